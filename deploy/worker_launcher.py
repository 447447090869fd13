"""Takes one incarnation of a worker from finding a host to its end. All waiting for Ray happens here, in threads."""

import threading
import time
from collections import deque
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TYPE_CHECKING, TypeVar

import psutil

from midstride.deploy.cluster.code_upload import CodeUpload
from midstride.deploy.cluster.connect import RayActor, answers, cluster_hosts, quickest, start_actor
from midstride.deploy.cluster.placement import ClusterHost
from midstride.deploy.host_processes import HostProcesses, HostResources, RemoteHostProcesses
from midstride.deploy.worker_actor import ProcessInfo, WorkerActor, WorkerConfig
from midstride.runtime.node import DRIVER, Handover, Plan
from midstride.runtime.transport.discovery import Attachment, Directory

if TYPE_CHECKING:
    from ray import ObjectRef

Result = TypeVar("Result")
_SEARCH_EVERY_S = 0.25
_CHECK_EVERY_S = 1.0
_HOST_TIMEOUT_S = 3.5


def not_started() -> dict[str, str | int | None]:
    """The description of a worker that has no process yet."""
    return {"host": None, "pid": None}


@dataclass
class Incarnation:
    """One life of a worker, as the driver knows it."""

    worker: str
    host: ClusterHost
    """Until it has found one, the host that it would prefer."""
    processes: HostProcesses | RemoteHostProcesses
    """Those of its host."""
    actor: RayActor | None = None
    pid: int | None = None
    description: dict[str, str | int | None] = field(default_factory=not_started)
    """Its entry in the run's summary."""
    death: str | None = None
    cancelled: bool = False
    ended: threading.Event = field(default_factory=threading.Event)
    """Set once its loop is over and its nodes have closed, or it has died."""


@dataclass(frozen=True)
class DriverHost:
    """The host on which the driver runs."""

    host: ClusterHost
    processes: HostProcesses
    resources: HostResources


class _Abandoned(Exception):
    """The incarnation has been cancelled, or its host has gone."""


class WorkerLauncher:
    """`run` blocks, and has a thread for each incarnation. The other methods return at once."""

    def __init__(
        self, plan: Plan, configs: Mapping[str, WorkerConfig], local: DriverHost, pack_code: Callable[[], CodeUpload]
    ) -> None:
        self._plan = plan
        self._configs = configs
        self._local = local
        self._lock = threading.Lock()
        self._spares: deque[RayActor] = deque(maxlen=1)
        self._remote_processes: dict[str, RemoteHostProcesses] = {}
        """By the id of their host."""
        self._directory: Directory | None = None
        self.raylets: frozenset[psutil.Process] = frozenset()
        """Those on the driver's host that have started workers."""
        self.attachment: Attachment | None = None
        """The driver's own. None if no worker can leave its host, and then nothing listens by TCP."""
        roaming = frozenset(worker for worker, config in configs.items() if config.needs.roams)
        if roaming:
            self._upload = pack_code()
            self._directory = Directory(local.resources.sockets, local.host.id, local.host.ip)
            announce = partial(self._directory.enter, DRIVER)
            self.attachment = Attachment(local.host.id, local.host.ip, self._directory.run_key, roaming, announce)

    def run(
        self,
        incarnation: Incarnation,
        roster: Mapping[str, int],
        handover: Callable[[], Handover],
        predecessor: Incarnation | None,
    ) -> None:
        """Start the incarnation in place of its predecessor, and wait for its end. A failure becomes its `death`."""
        import ray

        try:
            if predecessor:
                self._dismiss(predecessor)
            actor = self._start_somewhere(incarnation, roster, handover, predecessor)
            serving = actor.serve.remote()
            if predecessor and not self._roams(incarnation):
                self.keep_spare()
            self._await(serving, incarnation)
            return
        except _Abandoned:
            incarnation.death = "died"
        except ray.exceptions.RayActorError as error:
            last_line = str(error).strip().splitlines()[-1]
            incarnation.death = f"could not start: {last_line}" if incarnation.pid is None else "died"
        except ray.exceptions.RayTaskError as error:
            incarnation.death = f"could not run: {error.cause!r}"
        except Exception as error:
            incarnation.death = f"could not run: {error!r}"
        finally:
            incarnation.ended.set()
        self._dismiss(incarnation)

    def cancel(self, incarnation: Incarnation) -> None:
        """Kill the incarnation, or stop it from starting."""
        with self._lock:
            incarnation.cancelled = True
            if self._directory:
                self._directory.enter(incarnation.worker, None)
        if pid := incarnation.pid:
            incarnation.processes.kill(pid)

    def keep_spare(self) -> None:
        """Have a process ready for the next replacement. Starting one and loading its kernels takes seconds."""
        if not self._spares:
            spare = start_actor(WorkerActor, self._local.host.id)
            spare.enter_host.remote(self._local.resources)
            spare.warm_up.remote(self._plan)
            self._spares.append(spare)

    def take_output(self) -> str:
        """What workers on any host have written to their standard streams since the last call."""
        remote = [processes.take_output() for processes in list(self._remote_processes.values())]
        return self._local.processes.take_output() + "".join(remote)

    def close(self) -> None:
        self._spares.clear()  # Ray ends an actor that nothing refers to, and unlike `ray.kill` that never waits
        for processes in self._remote_processes.values():
            processes.close()
        if self._directory:
            self._directory.close()

    def _roams(self, incarnation: Incarnation) -> bool:
        return self._configs[incarnation.worker].needs.roams

    def _is_local(self, host: ClusterHost) -> bool:
        return host.id == self._local.host.id

    def _start_somewhere(
        self,
        incarnation: Incarnation,
        roster: Mapping[str, int],
        handover: Callable[[], Handover],
        predecessor: Incarnation | None,
    ) -> RayActor:
        """If its host is lost on the way, a worker that may roam tries another."""
        import ray

        roams = self._roams(incarnation)
        needs_host = roams and predecessor is not None
        while True:
            try:
                if needs_host:
                    self._find_host(incarnation)
                return self._start(incarnation, roster, handover, predecessor)
            except (_Abandoned, ray.exceptions.RayError):
                if incarnation.cancelled or not roams or answers(incarnation.host.ip, incarnation.host.port):
                    raise
                self._dismiss(incarnation)
                incarnation.pid = None
                needs_host = True

    def _find_host(self, incarnation: Incarnation) -> None:
        """Wait for a suitable host that answers, for as long as it takes."""
        needs = self._configs[incarnation.worker].needs
        while not incarnation.cancelled:
            suitable = [host for host in cluster_hosts() if not needs.lacking(host)]
            if host := quickest(suitable, preferred=incarnation.host.id):
                incarnation.host = host
                incarnation.description = not_started()
                return
            incarnation.description = not_started() | {"waiting_for": f"a host with {needs}"}
            time.sleep(_SEARCH_EVERY_S)
        raise _Abandoned

    def _start(
        self,
        incarnation: Incarnation,
        roster: Mapping[str, int],
        handover: Callable[[], Handover],
        predecessor: Incarnation | None,
    ) -> RayActor:
        """Bring the incarnation on its host to where it is ready to serve."""
        worker, host = incarnation.worker, incarnation.host
        actor, resources = self._take_actor(incarnation)
        entering = actor.enter_host.remote(resources)
        handed_over = handover()  # it may read the disk, which overlaps with the start of the process
        self._adopt(incarnation, self._await(entering, incarnation, host))
        if predecessor:
            self._await_exit(predecessor, incarnation)
        self._check(incarnation)
        attachment = replace(self.attachment, host=host.id, ip=host.ip, announce=None) if self.attachment else None
        preparing = actor.prepare.remote(self._plan, worker, roster, self._configs[worker], handed_over, attachment)
        granted, endpoint = self._await(preparing, incarnation, host)
        incarnation.description = incarnation.description | {"granted": granted}
        with self._lock:
            self._check(incarnation)
            if self._directory:
                self._directory.enter(worker, endpoint)
        return actor

    def _take_actor(self, incarnation: Incarnation) -> tuple[RayActor, HostResources]:
        """Give the incarnation the spare process if that suits it, and otherwise a new one."""
        host = incarnation.host
        needed = self._configs[incarnation.worker].needs.resources
        remote = None if self._is_local(host) else self._processes_on(host)
        incarnation.processes = remote or self._local.processes
        actor = None
        if remote is None and not needed:
            with suppress(IndexError):
                actor = self._spares.pop()
        if actor is None:
            actor = start_actor(WorkerActor, host.id, needed)
        incarnation.actor = actor
        if remote is None:
            return actor, self._local.resources
        return actor, self._await(remote.resources_reference, incarnation, host)

    def _processes_on(self, host: ClusterHost) -> RemoteHostProcesses:
        with self._lock:
            known = {host_id: remote for host_id, remote in self._remote_processes.items() if not remote.lost}
            if host.id not in known:
                known[host.id] = RemoteHostProcesses(host.id, self._upload)
            self._remote_processes = known
            return known[host.id]

    def _adopt(self, incarnation: Incarnation, process: ProcessInfo) -> None:
        incarnation.processes.adopt(process.pid)
        incarnation.pid = process.pid
        incarnation.description = {"host": process.hostname, "pid": process.pid}
        if self._is_local(incarnation.host):
            with suppress(psutil.NoSuchProcess):
                self.raylets = self.raylets | {psutil.Process(process.raylet_pid)}

    def _await_exit(self, predecessor: Incarnation, incarnation: Incarnation) -> None:
        """A predecessor on the same host may still hold the device, or the paths of the sockets."""
        processes = incarnation.processes
        while predecessor.processes is processes and (pid := predecessor.pid) and not processes.gone(pid):
            self._check(incarnation, incarnation.host)
            time.sleep(0.005 if self._is_local(incarnation.host) else 0.1)

    def _await(
        self, reference: "ObjectRef[Result]", incarnation: Incarnation, host: ClusterHost | None = None
    ) -> Result:
        import ray

        while not ray.wait([reference], timeout=_CHECK_EVERY_S)[0]:
            self._check(incarnation, host)
        return ray.get(reference)

    def _check(self, incarnation: Incarnation, host: ClusterHost | None = None) -> None:
        """Raises _Abandoned if the incarnation has been cancelled, or if this other host no longer answers."""
        if incarnation.cancelled:
            raise _Abandoned
        if host and not self._is_local(host) and not answers(host.ip, host.port, _HOST_TIMEOUT_S):
            raise _Abandoned

    def _dismiss(self, incarnation: Incarnation) -> None:
        """Kill its process. Ray is asked too, unless a signal on the driver's host is sure to do it."""
        import ray

        pid = incarnation.pid
        if pid:
            incarnation.processes.kill(pid)
        killed_here = pid is not None and incarnation.processes is self._local.processes
        if incarnation.actor is not None and not killed_here:
            ray.kill(incarnation.actor)
