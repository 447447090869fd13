"""Every use of Ray's private names, which any release of Ray may move.

If a name has moved, a patch that only saves time or noise is skipped. A patch that keeps Ray from calling or serving
other addresses raises RunFailed, because a plain assignment to the old name would succeed and do nothing.

Run as a module, this is `ray start` for a host of a cluster: see `run_ray_start`.
"""

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib import import_module
from importlib.metadata import version
from pathlib import Path
from typing import Any

from midstride.runtime.errors import RunFailed

_CONSTANTS = "ray._private.ray_constants"
_SERVICES = "ray._private.services"
_SCRIPTS = "ray.scripts.scripts"
_UNUSED_SERVICES = ("start_monitor", "start_api_server", "start_log_monitor")  # autoscaler, usage reporter, logs
_REGISTRATION_TIMEOUT_S = 5.0


def _lookup(module: str, name: str) -> Any:
    """What a dotted name in one of Ray's modules refers to. Raises RunFailed if it has moved."""
    try:
        found: object = import_module(module)
        for part in name.split("."):
            found = getattr(found, part)
    except (ImportError, AttributeError):
        raise RunFailed(
            f"Ray {version('ray')} has no {module}.{name}, which midstride needs to run Ray safely. "
            "Install a version of Ray that this midstride supports, or upgrade midstride."
        ) from None
    return found


def _replace(module: str, name: str, value: object) -> None:
    """Assign to a name that must exist already. Raises RunFailed if it has moved."""
    _lookup(module, name)
    setattr(import_module(module), name, value)


def skip_cloud_lookup(home: Path) -> None:
    """Prepare the home folder of Ray's processes. Without this file there, Ray asks cloud metadata addresses."""
    (home / "ray_bootstrap_config.yaml").write_text("{}")


def temp_folder_option(folder: Path) -> dict[str, str]:
    """The option of `ray.init` that puts Ray's sockets and logs in this folder."""
    return {"_temp_dir": str(folder)}


@contextmanager
def loopback_address() -> Iterator[None]:
    """Within the block, Ray takes 127.0.0.1 for this host's address, and does not connect outward to find another.

    An environment variable does the same, but only if it was set before anything imported Ray.
    """
    before = _lookup(_CONSTANTS, "ENABLE_RAY_CLUSTER")
    _replace(_CONSTANTS, "ENABLE_RAY_CLUSTER", False)
    try:
        yield
    finally:
        _replace(_CONSTANTS, "ENABLE_RAY_CLUSTER", before)


def silence_worker_reports() -> None:
    """Stop Ray from printing a page about each worker that the supervisor replaces."""
    with suppress(RunFailed):
        _replace("ray._private.worker", "_worker_logs_enabled", False)


@contextmanager
def lean_node() -> Iterator[None]:
    """Takes a second and 150 MB off a `ray.init` in this block, and a second off that Ray's shutdown."""
    from unittest.mock import patch

    try:
        node_class = _lookup("ray._private.node", "Node")
    except RunFailed:
        yield
        return
    patches: dict[str, Any] = {name: _do_nothing for name in _UNUSED_SERVICES if hasattr(node_class, name)}
    if hasattr(node_class, "start_ray_processes"):
        start_processes = node_class.start_ray_processes

        def start_without_delays(node: Any) -> None:
            start_processes(node)
            _await_registration(node)
            _kill_without_grace(node)

        patches["start_ray_processes"] = start_without_delays
    if not patches:
        yield
        return
    with patch.multiple(node_class, **patches):
        yield


def _do_nothing(*_arguments: object, **_options: object) -> None:
    pass


def _await_registration(node: Any) -> None:
    """Wait until the raylet has registered. Ray would wait for that too, but looks only once a second."""
    deadline_s = time.monotonic() + _REGISTRATION_TIMEOUT_S
    with suppress(AttributeError):
        while not node.get_gcs_client().get_all_node_info() and time.monotonic() < deadline_s:
            time.sleep(0.02)


def _kill_without_grace(node: Any) -> None:
    """At shutdown, Ray would give each of its processes a second to end by itself."""
    if not hasattr(node, "kill_all_processes"):
        return
    node_class = type(node)

    def kill_at_once(**options: object) -> None:
        try:
            node_class.kill_all_processes(node, check_alive=False, wait=True)
        except TypeError:  # its arguments have changed
            node_class.kill_all_processes(node, **options)

    node.kill_all_processes = kill_at_once


def _call_token_loader(method: str, **options: object) -> object:
    loader = _lookup("ray._raylet", "AuthenticationTokenLoader.instance")()
    return _lookup("ray._raylet", f"AuthenticationTokenLoader.{method}")(loader, **options)


def forget_token() -> None:
    """Make Ray read its token afresh. It may still hold that of another cluster."""
    _call_token_loader("reset_cache")


def has_token() -> bool:
    forget_token()
    return bool(_call_token_loader("has_token", ignore_auth_mode=True))


def create_token_if_missing() -> None:
    """Write a new token to ~/.ray/auth_token, unless Ray finds one."""
    forget_token()
    _call_token_loader("create_token_if_missing")


def free_resources() -> dict[str, dict[str, float]]:
    """The amount of each resource that nothing holds, by Ray's id of the host."""
    return dict(_lookup("ray._private.state", "available_resources_per_node")())


def patch_ray_start(ip: str) -> None:
    """Make `ray start` in this process use this address, call no outside one, and serve no ray:// clients.

    Even with --node-ip-address, Ray finds the host's address by connecting a socket toward a public one. The setting
    that stops this in all its processes also makes `ray start` refuse to join a cluster, so it is lifted here alone.
    """
    _replace(_SERVICES, "node_ip_address_from_perspective", lambda _address=None: ip)
    _replace(_SCRIPTS, "get_ray_client_dependency_error", ImportError)
    _replace(_CONSTANTS, "ENABLE_RAY_CLUSTER", True)


def run_ray_start(options: list[str]) -> None:
    """`ray start` with these options, once this host's address has been read from standard input."""
    start = _lookup(_SCRIPTS, "start")  # the import is slow, so a host that waits for its head does it first
    ip = input()
    patch_ray_start(ip)
    start(["--node-ip-address", ip, *options])


if __name__ == "__main__":
    run_ray_start(sys.argv[1:])
