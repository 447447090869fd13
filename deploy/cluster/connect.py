"""The driver's connection to a Ray cluster that is already running."""

import logging
import socket
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed, wait
from contextlib import contextmanager
from dataclasses import replace
from operator import itemgetter
from typing import Any

import psutil

from midstride.deploy.cluster.placement import ClusterHost, Needs, assign
from midstride.deploy.embedded import SETTINGS, environment, start_ray
from midstride.runtime.errors import BadInput

PORT = 6379
TOKEN_ADVICE = "Copy ~/.ray/auth_token from the head's host, or set RAY_AUTH_TOKEN to its contents."
_HEAD_START_S = 0.3
_RELEASE_S = 2.0  # Ray takes a moment to free what the run before this one held


def split_address(address: str) -> tuple[str, int]:
    host, colon, port = address.strip().rpartition(":")
    if not colon or port.endswith("]"):
        host, port = address.strip(), str(PORT)
    if not host or "/" in address or not (port.isdecimal() and 0 < int(port) < 2**16):
        raise BadInput(f"{address!r} is not the address of a Ray head. Write HOST:PORT, as in 192.168.1.20:{PORT}.")
    return host.strip("[]"), int(port)


def join_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def answers(host: str, port: int, patience_s: float = 1.5) -> bool:
    """Ray takes up to a minute to give up on a host, and a new connection tells at once. One lost packet is allowed."""
    try:
        socket.create_connection((host, port), patience_s).close()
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
    """Whether a Ray is there to be used as it is."""
    return "ray" in sys.modules and sys.modules["ray"].is_initialized()


def cluster_hosts() -> list[ClusterHost]:
    """Those that Ray holds to be alive, in order of address."""
    import ray

    state: Any = ray._private.state
    free = state.available_resources_per_node()
    nodes = sorted((node for node in state.nodes() if node["Alive"]), key=lambda node: node["NodeManagerAddress"])
    fields = itemgetter("NodeID", "NodeManagerAddress", "NodeManagerPort", "Labels", "Resources")
    return [replace(ClusterHost(*fields(node)), free=free.get(node["NodeID"], {})) for node in nodes]


def home_id() -> str:
    import ray

    return str(ray.get_runtime_context().get_node_id())


def reachable(hosts: Sequence[ClusterHost]) -> list[ClusterHost]:
    with ThreadPoolExecutor(32) as pool:
        answered = list(pool.map(lambda host: answers(host.ip, host.port), hosts))
    return [host for host, there in zip(hosts, answered, strict=True) if there]


def quickest(hosts: Sequence[ClusterHost], preferred: str) -> ClusterHost | None:
    """The first to answer. The one with the `preferred` id has a head start."""
    pool = ThreadPoolExecutor(32)
    try:
        ordered = sorted(hosts, key=lambda host: host.id != preferred)
        asked = {pool.submit(answers, host.ip, host.port): host for host in ordered}
        first = [future for future, host in asked.items() if host.id == preferred]
        if any(future.result() for future in wait(first, _HEAD_START_S).done):
            return ordered[0]
        return next((asked[future] for future in as_completed(asked) if future.result()), None)
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def place(needs: Mapping[str, Needs]) -> dict[str, ClusterHost]:
    """A host for each worker. Raises BadInput."""
    deadline = time.monotonic() + _RELEASE_S
    while True:
        hosts, here = cluster_hosts(), home_id()
        home = next(host for host in hosts if host.id == here)
        try:
            return assign(needs, reachable(hosts), home)
        except BadInput:
            if time.monotonic() > deadline or all(host.free == host.resources for host in hosts):
                raise
        time.sleep(0.2)


def on_host(host_id: str, resources: Mapping[str, float] | None = None) -> dict[str, Any]:
    """The options of a Ray actor that is to run there, and hold these."""
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    custom, names = dict(resources or {}), {"CPU": "num_cpus", "GPU": "num_gpus", "memory": "memory"}
    built_in = {option: custom.pop(name) for name, option in names.items() if name in custom}
    strategy = NodeAffinitySchedulingStrategy(host_id, soft=False)
    return {"num_cpus": 0, "max_restarts": 0, "scheduling_strategy": strategy, "resources": custom} | built_in
