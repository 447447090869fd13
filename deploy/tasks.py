"""Independent pieces of work as Ray tasks."""

import atexit
import os
import secrets
from collections.abc import Callable, Generator, Sequence
from contextlib import ExitStack
from itertools import islice
from typing import Any, TypeVar

from midstride.deploy.cluster.code_upload import CodeLocation, CodeUpload, pack_user_code
from midstride.deploy.cluster.connect import cluster_hosts, home_id, on_cluster
from midstride.deploy.embedded import embedded_ray
from midstride.runtime.errors import BadInput, RunFailed
from midstride.runtime.storage.files import scratch_folder

Outcome = TypeVar("Outcome")
_RETRIES, _RETRIES_ON_CLUSTER = 2, 5
_unpacked: dict[str, CodeLocation] = {}
"""For as long as the process lives, since the modules that it has imported may import others."""


def slots() -> int:
    """How many tasks can run at once: here, or on the cluster that has been joined."""
    if not on_cluster():
        return len(os.sched_getaffinity(0))
    if not (cpus := int(sum(host.resources.get("CPU", 0) for host in cluster_hosts()))):
        raise BadInput("No host of the cluster offers a CPU. Add one with `midstride join`.")
    return cpus


def _call(
    function: Callable[..., Outcome],
    arguments: tuple[Any, ...],
    home: tuple[str, CodeLocation],
    shipped: tuple[str, CodeUpload] | None,
) -> Outcome:
    driver_host, code_location = home
    if shipped and home_id() != driver_host:
        name, upload = shipped
        if name not in _unpacked:
            atexit.register((stack := ExitStack()).close)
            _unpacked[name] = upload.unpack(stack.enter_context(scratch_folder()))
        code_location = _unpacked[name]
    code_location.enter()
    return function(*arguments)


def as_completed(
    function: Callable[..., Outcome], calls: Sequence[tuple[Any, ...]], jobs: int, upload: CodeUpload | None = None
) -> Generator[tuple[int, Outcome | RunFailed], None, None]:
    """Each call's position and outcome, with at most `jobs` running at once. Close the iterator to end them all.

    A call whose process or host dies is tried again, so it must be safe to repeat.
    """
    upload = upload or (pack_user_code() if on_cluster() and slots() else None)
    with embedded_ray(jobs):
        import ray

        task: Any = ray.remote(max_retries=_RETRIES_ON_CLUSTER if upload else _RETRIES)(_call)
        home, shipped = (home_id(), CodeLocation.here()), upload and ray.put((secrets.token_hex(8), upload))
        waiting, running = enumerate(calls), dict[Any, int]()
        try:
            while True:
                for position, arguments in islice(waiting, jobs - len(running)):
                    running[task.remote(function, arguments, home, shipped)] = position
                if not running:
                    return
                for done in ray.wait(list(running), timeout=1)[0]:
                    position = running.pop(done)
                    try:
                        yield position, ray.get(done)
                    except ray.exceptions.RayError as error:
                        yield position, RunFailed(str(error).strip().splitlines()[-1])
                    del done  # at shutdown, Ray would try to recover a result that is still referred to
        finally:
            for reference in running:
                ray.cancel(reference, force=True)
