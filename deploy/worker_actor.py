"""What runs inside a Ray actor: one incarnation of one worker."""

import gc
import os
import socket
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from midstride.deploy.cluster.placement import Needs
from midstride.deploy.host_processes import Site
from midstride.runtime.clocks.cores import Role, pin, take_io_role, take_role, yield_when_stuck
from midstride.runtime.clocks.wall import WallLoop
from midstride.runtime.durations import Nanos
from midstride.runtime.node import Handover, Plan
from midstride.runtime.transport.discovery import Attachment, Endpoint

_YOUNG_OBJECTS = 5000  # more than wait to be taped, so that only real garbage sets off a collection


@dataclass(frozen=True)
class WorkerConfig:
    """How and where a worker is to run."""

    role: Role
    rank: int = 0
    period_ns: Nanos = 0
    """Of the ticks that it keeps, if any."""
    needs: Needs = field(default_factory=Needs)


class WorkerActor:
    def settle(self, site: Site) -> tuple[str, int, int]:
        """Call it first, since a plan may name the user's modules. Gives its host's name, its pid and its raylet's."""
        self._site = site
        site.code_location.enter()
        return socket.gethostname(), os.getpid(), os.getppid()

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
        given: Handover,
        attachment: Attachment | None,
    ) -> tuple[str, Endpoint | None]:
        """Make the nodes, then move to the worker's core. Says what was granted, and where other hosts find it."""
        site, endpoints = self._site, list[Endpoint]()
        # Ray runs no clean-up when the driver or the raylet dies, so the loop watches for that itself.
        self._lifelines = [os.pidfd_open(pid) for pid in (site.steward_pid, os.getppid())]
        if config.role == "restless" and site.cores.control is None:
            config = replace(config, role="world")
        self._config = config
        attachment = attachment and replace(attachment, announce=endpoints.append)
        self._loop = WallLoop(name, plan, roster, site.sockets, attachment)
        sys.stdout = sys.stderr = self._loop.worker.printed
        self._loop.worker.start(given)
        gc.collect()
        gc.freeze()  # later collections see only what the loop itself has made, and take microseconds
        gc.set_threshold(_YOUNG_OBJECTS)
        pin(os.getpid(), site.cores.others)
        take_io_role(config.role, site.cores, config.rank)  # inherited by the I/O thread
        self._loop.link()
        return take_role(config.role, site.cores, config.rank), next(iter(endpoints), None)

    def serve(self) -> None:
        if self._config.role == "control":
            yield_when_stuck()
        try:
            self._loop.serve(self._config.period_ns, self._lifelines, restless=self._config.role == "restless")
        finally:
            self._loop.close(linger_ms=1000)
