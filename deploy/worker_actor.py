"""The Ray actor in which one incarnation of one worker runs."""

import gc
import os
import signal
import socket
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from midstride.deploy.cluster.placement import Needs
from midstride.deploy.host_processes import INTERRUPT, HostResources
from midstride.deploy.processes import pidfd_open
from midstride.deploy.worker_output import capture_output
from midstride.runtime.clocks.cores import Role, pin, take_io_role, take_role, yield_when_stuck
from midstride.runtime.clocks.wall import WallLoop
from midstride.runtime.durations import Nanos
from midstride.runtime.node import Handover, Plan
from midstride.runtime.slow_calls import Announcer
from midstride.runtime.transport.discovery import Attachment, Endpoint

_GC_THRESHOLD = 5000  # more objects than wait in a worker's trace, so that only real garbage sets off a collection
_LINGER_MS = 1000  # for the last reports to leave


@dataclass(frozen=True)
class WorkerConfig:
    """How and where a worker is to run."""

    role: Role
    rank: int = 0
    """Its priority within the role: see `take_role`."""
    period_ns: Nanos = 0
    """The period of its ticks, or 0 if it has none."""
    needs: Needs = field(default_factory=Needs)


class ProcessInfo(NamedTuple):
    hostname: str
    pid: int
    raylet_pid: int


class WorkerActor:
    """The driver calls `enter_host`, `prepare` and `serve` in turn. A spare gets `warm_up` while it waits."""

    def enter_host(self, resources: HostResources) -> ProcessInfo:
        """Make the user's code importable. This comes first, since a plan may refer to the user's modules."""
        self._resources = resources
        capture_output()  # a spare does this twice, which drops what it printed while warming up
        resources.code_location.enter()
        return ProcessInfo(socket.gethostname(), os.getpid(), os.getppid())

    def warm_up(self, plan: Plan) -> None:
        """Do the slow part of `prepare` ahead of need."""
        plan.warm_up()
        gc.collect()
        gc.freeze()

    def prepare(
        self,
        plan: Plan,
        name: str,
        roster: Mapping[str, int],
        config: WorkerConfig,
        handover: Handover,
        attachment: Attachment | None,
    ) -> tuple[str, Endpoint | None]:
        """Make the worker's nodes, open its sockets, and move to its core.

        Returns the core and priority that were granted, in words, and on a cluster where other hosts reach the worker.
        """
        cores = self._resources.cores
        # Ray runs no clean-up when the driver or the raylet dies, so the loop watches for that itself.
        self._lifelines = [pidfd_open(self._resources.owner_pid), pidfd_open(os.getppid())]
        if config.role == "restless" and cores.control is None:
            config = replace(config, role="world")
        self._config = config
        endpoints: list[Endpoint] = []
        if attachment:
            attachment = replace(attachment, announce=endpoints.append)
        self._loop = WallLoop(name, plan, roster, self._resources.sockets, attachment)
        announcer = self._loop.worker.slow_call = Announcer(self._loop.worker.report_now, name)
        signal.signal(INTERRUPT, announcer.interrupt)
        self._loop.worker.start(handover)
        gc.collect()
        gc.freeze()  # later collections see only what the loop itself has made, and take microseconds
        gc.set_threshold(_GC_THRESHOLD)
        pin(os.getpid(), cores.others)
        take_io_role(config.role, cores, config.rank)  # inherited by the I/O thread, which `link` starts
        self._loop.link()
        granted = take_role(config.role, cores, config.rank)
        return granted, endpoints[0] if endpoints else None

    def serve(self) -> None:
        """Run the worker's loop until it is told to leave, or its driver or raylet dies."""
        if self._config.role == "control":
            yield_when_stuck()
        try:
            self._loop.serve(self._config.period_ns, self._lifelines, restless=self._config.role == "restless")
        finally:
            self._loop.close(linger_ms=_LINGER_MS)
