"""Runs workers as Ray actors. Ray starts their processes, and no message between them passes through it."""

import os
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager

import psutil

from midstride.deploy.cluster.code_upload import CodeUpload
from midstride.deploy.cluster.connect import place, this_host
from midstride.deploy.embedded import embedded_ray
from midstride.deploy.host_processes import HostProcesses
from midstride.deploy.processes import alive, with_descendants
from midstride.deploy.worker_actor import WorkerConfig
from midstride.deploy.worker_launcher import DriverHost, Incarnation, WorkerLauncher, not_started
from midstride.runtime.clocks.cores import pin
from midstride.runtime.durations import Nanos
from midstride.runtime.errors import RunFailed
from midstride.runtime.node import Handover, Plan

_CLOSE_TIMEOUT_S = 3.0


class RayHost:
    """The supervisor's `Host` on the wall clock. The supervisor never waits: a thread launches each incarnation."""

    def __init__(
        self,
        plan: Plan,
        configs: Mapping[str, WorkerConfig],
        local: DriverHost,
        ray_processes: list[psutil.Process],
        pack_code: Callable[[], CodeUpload],
    ) -> None:
        """`ray_processes` are those of an embedded Ray, and empty on a cluster."""
        self._local = local
        self._ray_processes = ray_processes
        self._ray_servers = {process for process in ray_processes if process.name() in ("raylet", "gcs_server")}
        self._incarnations: dict[str, Incarnation] = {}
        self._threads: list[threading.Thread] = []
        needs = {worker: config.needs for worker, config in configs.items() if not config.needs.empty}
        self._first_hosts = place(needs) if needs else {}
        self._launcher = WorkerLauncher(plan, configs, local, pack_code)
        self.sockets = local.resources.sockets
        """The folder of the sockets on the driver's host."""
        self.attachment = self._launcher.attachment
        """How the driver's own worker is reached from other hosts. None if the run uses none."""

    def start(self, worker: str, roster: Mapping[str, int], handover: Callable[[], Handover]) -> None:
        self.kill(worker)
        predecessor = self._incarnations.get(worker)
        host = predecessor.host if predecessor else self._first_hosts.get(worker, self._local.host)
        incarnation = self._incarnations[worker] = Incarnation(worker, host, self._local.processes)
        arguments = (incarnation, roster, handover, predecessor)
        thread = threading.Thread(target=self._launcher.run, args=arguments, name=f"launch-{worker}", daemon=True)
        self._threads = [*(other for other in self._threads if other.is_alive()), thread]
        thread.start()

    def death(self, worker: str) -> str | None:
        if not all(map(alive, self._ray_servers | self._launcher.raylets)):
            raise RunFailed("Ray's own processes died, and the workers with them.")
        incarnation = self._incarnations[worker]
        if incarnation.death:
            return incarnation.death
        pid = incarnation.pid
        return "died" if pid and incarnation.processes.gone(pid) else None

    def starved_ns(self, worker: str) -> Nanos:
        incarnation = self._incarnations[worker]
        pid = incarnation.pid
        return incarnation.processes.starved_ns(pid) if pid else 0

    def describe(self, worker: str) -> dict[str, str | int | None]:
        incarnation = self._incarnations.get(worker)
        return incarnation.description if incarnation else not_started()

    def kill(self, worker: str) -> None:
        if incarnation := self._incarnations.get(worker):
            self._launcher.cancel(incarnation)

    def freeze(self, worker: str, duration_ns: Nanos) -> None:
        incarnation = self._incarnations[worker]
        if pid := incarnation.pid:
            incarnation.processes.freeze(pid, duration_ns)

    def interrupt(self, worker: str) -> None:
        incarnation = self._incarnations[worker]
        if pid := incarnation.pid:
            incarnation.processes.interrupt(pid)

    def take_output(self) -> str:
        """What the workers have written to their standard streams since the last call."""
        return self._launcher.take_output()

    def has_ended(self, worker: str, timeout_s: float) -> bool:
        """Wait this long for a worker that was told to leave."""
        incarnation = self._incarnations[worker]
        return incarnation.cancelled or incarnation.ended.wait(timeout_s)

    def error_of(self, worker: str) -> str | None:
        """What went wrong, if it ended otherwise than by leaving or by `kill`."""
        incarnation = self._incarnations[worker]
        return None if incarnation.cancelled else incarnation.death

    def clear_control_core(self) -> None:
        """Move the driver and an embedded Ray off the control core. Until the run begins, they may as well use it."""
        worker_pids = [incarnation.pid for incarnation in self._incarnations.values()]
        for process in [psutil.Process(), *with_descendants(self._ray_processes)]:
            if process.pid not in worker_pids:
                pin(process.pid, self._local.resources.cores.others)

    def keep_spare(self) -> None:
        """Have a process ready for the next replacement."""
        self._launcher.keep_spare()

    def close(self) -> None:
        """Kill all workers, once those that were told to leave have had a moment to close their devices."""
        self._join_threads()
        for worker in self._incarnations:
            self.kill(worker)
        self._join_threads()
        self._launcher.close()

    def _join_threads(self) -> None:
        deadline_s = time.monotonic() + _CLOSE_TIMEOUT_S
        for thread in self._threads:
            thread.join(max(0, deadline_s - time.monotonic()))


@contextmanager
def ray_host(plan: Plan, configs: Mapping[str, WorkerConfig], pack_code: Callable[[], CodeUpload]) -> Iterator[RayHost]:
    """A host for the plan's workers: on the cluster that has been joined, or else on an embedded Ray.

    `pack_code` gives the user's code. It is called only if a worker may go to another host.
    """
    with ExitStack() as stack:
        stack.callback(pin, os.getpid(), frozenset(os.sched_getaffinity(0)))
        processes = stack.enter_context(closing(HostProcesses()))
        resources = processes.open()
        # Ray starts this many processes ahead of need.
        ray_processes = stack.enter_context(embedded_ray(cpus=len(plan.workers)))
        local = DriverHost(this_host(), processes, resources)
        yield stack.enter_context(closing(RayHost(plan, configs, local, ray_processes, pack_code)))
