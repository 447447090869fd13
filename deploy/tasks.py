"""Runs independent calls, such as a sweep's runs, as Ray tasks."""

import atexit
import os
import secrets
from collections.abc import Callable, Generator, Sequence
from contextlib import ExitStack
from itertools import islice
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from midstride.deploy.cluster.code_upload import CodeLocation, CodeUpload
from midstride.deploy.cluster.connect import cluster_hosts, on_cluster, this_host_id
from midstride.deploy.embedded import embedded_ray
from midstride.runtime.errors import BadInput, RunFailed
from midstride.runtime.storage.files import scratch_folder

if TYPE_CHECKING:
    from ray import ObjectRef

Outcome = TypeVar("Outcome")
_RETRIES = 2
_RETRIES_ON_CLUSTER = 5
_unpacked: dict[str, CodeLocation] = {}
"""By `_TaskCode.name`. They stay for as long as the process, since a module that it has imported may import others."""


class _TaskCode(NamedTuple):
    """Where the tasks of one `as_completed` find the user's code."""

    name: str
    driver_host_id: str
    on_driver_host: CodeLocation
    upload: CodeUpload | None

    def location(self) -> CodeLocation:
        if self.upload is None or this_host_id() == self.driver_host_id:
            return self.on_driver_host
        if self.name not in _unpacked:
            until_exit = ExitStack()
            atexit.register(until_exit.close)
            _unpacked[self.name] = self.upload.unpack(until_exit.enter_context(scratch_folder()))
        return _unpacked[self.name]


def slots() -> int:
    """How many tasks can run at once: here, or on the cluster that has been joined."""
    if not on_cluster():
        return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    cpus = int(sum(host.resources.get("CPU", 0) for host in cluster_hosts()))
    if not cpus:
        raise BadInput("No host of the cluster offers a CPU. Add one with `midstride join`.")
    return cpus


def _call(function: Callable[..., Outcome], arguments: tuple[object, ...], code: _TaskCode) -> Outcome:
    code.location().enter()
    return function(*arguments)


def as_completed(
    function: Callable[..., Outcome], calls: Sequence[tuple[object, ...]], jobs: int, upload: CodeUpload | None = None
) -> Generator[tuple[int, Outcome | RunFailed], None, None]:
    """Call `function` with each tuple of arguments, at most `jobs` at once. Close the iterator to end them all.

    Yields each call's index and its result or failure. A call whose process or host dies is tried again, so it must be
    safe to repeat. On a cluster, give the `upload` of the user's code.
    """
    if on_cluster():
        slots()  # refuses a cluster on which the tasks would wait for ever
    with embedded_ray(jobs):
        import ray

        task: Any = ray.remote(max_retries=_RETRIES_ON_CLUSTER if upload else _RETRIES)(_call)
        code = ray.put(_TaskCode(secrets.token_hex(8), this_host_id(), CodeLocation.here(), upload))
        waiting = enumerate(calls)
        running: dict[ObjectRef[Outcome], int] = {}
        try:
            while True:
                for index, arguments in islice(waiting, jobs - len(running)):
                    running[task.remote(function, arguments, code)] = index
                if not running:
                    return
                finished, _ = ray.wait(list(running), timeout=1)
                # Each is dropped at once: at shutdown, Ray would try to recover a result that is still referred to.
                while finished:
                    index = running.pop(finished[-1])
                    yield index, _outcome(finished.pop())
        finally:
            for reference in running:
                ray.cancel(reference, force=True)


def _outcome(reference: "ObjectRef[Outcome]") -> Outcome | RunFailed:
    import ray

    try:
        return ray.get(reference)
    except ray.exceptions.RayError as error:
        return RunFailed(str(error).strip().splitlines()[-1])
