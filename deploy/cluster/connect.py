"""The driver's connection to a Ray cluster that is already running."""

import logging
import socket
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed, wait
from contextlib import contextmanager
from typing import Any, TypeAlias

import psutil

from midstride.deploy.cluster.placement import ClusterHost, Needs, assign
from midstride.deploy.embedded import start_ray
from midstride.deploy.ray_environment import SETTINGS, environment
from midstride.deploy.ray_internals import free_resources
from midstride.runtime.errors import BadInput

RayActor: TypeAlias = Any
"""A handle to a Ray actor. Ray makes its methods at run time, so they have no static types."""

PORT = 6379
TOKEN_ADVICE = "Copy ~/.ray/auth_token from the head's host, or set RAY_AUTH_TOKEN to its contents."
_ACTOR_OPTIONS = {"CPU": "num_cpus", "GPU": "num_gpus", "memory": "memory"}
_MOST_PROBES = 32  # at once
_PREFERENCE_S = 0.3
_RELEASE_S = 2.0  # Ray takes a moment to free what the run before this one held


def split_address(address: str) -> tuple[str, int]:
    """The host and port of "HOST", "HOST:PORT" or "[IPV6]:PORT". Raises BadInput."""
    host, colon, port = address.strip().rpartition(":")
    if not colon or port.endswith("]"):
        host, port = address.strip(), str(PORT)
    if not host or "/" in address or not (port.isdecimal() and 0 < int(port) < 2**16):
        raise BadInput(f"{address!r} is not the address of a Ray head. Write HOST:PORT, as in 192.168.1.20:{PORT}.")
    return host.strip("[]"), int(port)


def join_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def answers(host: str, port: int, timeout_s: float = 1.5) -> bool:
    """Whether a TCP connection to this port succeeds. The default timeout allows for one lost packet.

    This tells at once that a host is gone, which Ray takes up to a minute to notice.
    """
    try:
        socket.create_connection((host, port), timeout_s).close()
    except (OSError, UnicodeError):
        return False
    return True


@contextmanager
def joined(address: str | None) -> Iterator[None]:
    """Within the block, runs and sweeps use the cluster with this head, or "auto" for this host's. Raises BadInput."""
    if address is None:
        yield
        return
    if address != "auto":
        host, port = split_address(address)
        if not answers(host, port, 4):
            raise BadInput(f"No Ray head answers at {address}. Check the address, or start one with `midstride head`.")
        address = join_address(host, port)
    if not any(process.info["name"] == "raylet" for process in psutil.process_iter(["name"])):
        raise BadInput("This host is in no cluster. First run `midstride head` or `midstride join` on it.")
    if on_cluster():
        raise BadInput("This process is already connected to Ray. Leave out the address, and the run uses that Ray.")
    with environment(SETTINGS):
        import ray

        try:
            try:
                start_ray(address=address, logging_level=logging.CRITICAL)
            except ray.exceptions.AuthenticationError:
                raise BadInput(f"Ray's token is missing or wrong for the cluster. {TOKEN_ADVICE}") from None
            except (ConnectionError, RuntimeError, ValueError) as error:
                raise BadInput(f"Cannot join the cluster at {address}: {str(error).strip()}") from None
            yield
        finally:
            ray.shutdown()


def on_cluster() -> bool:
    """Whether this process is connected to Ray already, by `joined` or by the user's own `ray.init`."""
    return "ray" in sys.modules and sys.modules["ray"].is_initialized()


def cluster_hosts() -> list[ClusterHost]:
    """The hosts that Ray holds to be alive, in order of address."""
    import ray

    free = free_resources()
    hosts = [
        ClusterHost(
            id=entry["NodeID"],
            ip=entry["NodeManagerAddress"],
            port=entry["NodeManagerPort"],
            labels=entry["Labels"],
            resources=entry["Resources"],
            free=free.get(entry["NodeID"], {}),
        )
        for entry in ray.nodes()  # type: ignore[no-untyped-call]
        if entry["Alive"]
    ]
    return sorted(hosts, key=lambda host: host.ip)


def this_host_id() -> str:
    import ray

    return str(ray.get_runtime_context().get_node_id())


def this_host() -> ClusterHost:
    """Its id and address alone."""
    import ray

    return ClusterHost(this_host_id(), ray.util.get_node_ip_address())  # type: ignore[no-untyped-call]


def reachable(hosts: Sequence[ClusterHost]) -> list[ClusterHost]:
    """Those of the hosts that answer."""
    with ThreadPoolExecutor(_MOST_PROBES) as pool:
        answered = list(pool.map(lambda host: answers(host.ip, host.port), hosts))
    return [host for host, there in zip(hosts, answered, strict=True) if there]


def quickest(hosts: Sequence[ClusterHost], preferred: str) -> ClusterHost | None:
    """The first host to answer, or the one with the `preferred` id if that answers promptly."""
    pool = ThreadPoolExecutor(_MOST_PROBES)
    try:
        ordered = sorted(hosts, key=lambda host: host.id != preferred)
        asked = {pool.submit(answers, host.ip, host.port): host for host in ordered}
        first = [future for future, host in asked.items() if host.id == preferred]
        if any(future.result() for future in wait(first, _PREFERENCE_S).done):
            return ordered[0]
        return next((asked[future] for future in as_completed(asked) if future.result()), None)
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def place(needs: Mapping[str, Needs]) -> dict[str, ClusterHost]:
    """A host of the cluster for each worker. Raises BadInput."""
    deadline_s = time.monotonic() + _RELEASE_S
    driver_host_id = this_host_id()
    while True:
        hosts = cluster_hosts()
        driver_host = next(host for host in hosts if host.id == driver_host_id)
        try:
            return assign(needs, reachable(hosts), driver_host)
        except BadInput:
            nothing_held = all(host.free == host.resources for host in hosts)
            if nothing_held or time.monotonic() > deadline_s:
                raise
        time.sleep(0.2)


def start_actor(actor_class: type, host_id: str, resources: Mapping[str, float] | None = None) -> RayActor:
    """Start a Ray actor on a host. It holds these resources, and no CPU unless they name one."""
    import ray
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    custom = dict(resources or {})
    options: dict[str, object] = {"num_cpus": 0, "max_restarts": 0}
    for name, option in _ACTOR_OPTIONS.items():
        if name in custom:
            options[option] = custom.pop(name)
    strategy = NodeAffinitySchedulingStrategy(host_id, soft=False)
    return ray.remote(actor_class).options(scheduling_strategy=strategy, resources=custom, **options).remote()
