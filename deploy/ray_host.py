"""Workers as Ray actors: Ray starts them, and no message passes through it."""

import os
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import psutil

from midstride.deploy.cluster.code_upload import pack_user_code
from midstride.deploy.cluster.connect import answers, cluster_hosts, home_id, on_host, place, quickest
from midstride.deploy.cluster.placement import ClusterHost
from midstride.deploy.embedded import alive, embedded_ray, with_descendants
from midstride.deploy.host_processes import HostProcesses, RemoteHostProcesses, Site
from midstride.deploy.worker_actor import WorkerActor, WorkerConfig
from midstride.runtime.clocks.cores import pin
from midstride.runtime.durations import Nanos
from midstride.runtime.errors import RunFailed
from midstride.runtime.node import DRIVER, Handover, Plan
from midstride.runtime.transport.discovery import Attachment, Directory

_LOOK_EVERY_S = 0.25


@dataclass
class _Incarnation:
    worker: str
    host: ClusterHost
    """Until it has found one, the host that it would prefer."""
    steward: HostProcesses | RemoteHostProcesses
    actor: Any = None
    pid: int | None = None
    description: dict[str, Any] = field(default_factory=lambda: {"host": None, "pid": None})
    death: str | None = None
    unwanted: bool = False


class _Abandoned(Exception):
    """The incarnation is no longer wanted, or its host has gone."""


class RayHost:
    """The supervisor's `Host` on the wall clock. Each incarnation is minded by a thread, where all waiting happens."""

    def __init__(
        self,
        plan: Plan,
        worker_configs: Mapping[str, WorkerConfig],
        steward: HostProcesses,
        site: Site,
        ray_processes: list[psutil.Process],
    ) -> None:
        import ray

        self.sockets = site.sockets
        self._ray: Any = ray
        self._plan, self._postings, self._ray_processes = plan, worker_configs, ray_processes
        self._steward, self._site = steward, site
        self._actor_class: Any = ray.remote(WorkerActor)
        self._raylets = {process for process in ray_processes if process.name() in ("raylet", "gcs_server")}
        self._incarnations: dict[str, _Incarnation] = {}
        self._threads: list[threading.Thread] = []
        self._spares: deque[Any] = deque(maxlen=1)
        self._lock = threading.Lock()
        self._stewards: dict[str, RemoteHostProcesses] = {}
        self._home = home = ClusterHost(home_id(), self._ray.util.get_node_ip_address())
        needs = {worker: config.needs for worker, config in worker_configs.items() if str(config.needs)}
        self._placed = place(needs) if needs else {}
        self._directory: Directory | None = None
        self.attachment: Attachment | None = None
        """The driver's own. None while no worker can leave its host, and then nothing listens by TCP."""
        if roaming := frozenset(worker for worker in needs if needs[worker].roams):
            self._upload, self._directory = pack_user_code(), Directory(site.sockets, home.id, home.ip)
            announce = partial(self._directory.enter, DRIVER)
            self.attachment = Attachment(home.id, home.ip, self._directory.run_key, roaming, announce)

    def start(self, worker: str, roster: Mapping[str, int], handover: Callable[[], Handover]) -> None:
        self.kill(worker)
        earlier = self._incarnations.get(worker)
        host = earlier.host if earlier else self._placed.get(worker, self._home)
        incarnation = self._incarnations[worker] = _Incarnation(worker, host, self._steward)
        arguments = (incarnation, roster, handover, earlier)
        thread = threading.Thread(target=self._mind, args=arguments, name=f"mind-{worker}", daemon=True)
        self._threads = [*(thread for thread in self._threads if thread.is_alive()), thread]
        thread.start()

    def death(self, worker: str) -> str | None:
        if not all(map(alive, self._raylets)):
            raise RunFailed("Ray's own processes died, and the workers with them.")
        incarnation = self._incarnations[worker]
        return incarnation.death or ("died" if (pid := incarnation.pid) and incarnation.steward.gone(pid) else None)

    def starved_ns(self, worker: str) -> Nanos:
        incarnation = self._incarnations[worker]
        return incarnation.steward.starved_ns(pid) if (pid := incarnation.pid) else 0

    def describe(self, worker: str) -> dict[str, Any]:
        incarnation = self._incarnations.get(worker)
        return incarnation.description if incarnation else {"host": None, "pid": None}

    def kill(self, worker: str) -> None:
        if incarnation := self._incarnations.get(worker):
            with self._lock:
                incarnation.unwanted = True
                if self._directory:
                    self._directory.enter(worker, None)
            if pid := incarnation.pid:
                incarnation.steward.kill(pid)

    def freeze(self, worker: str, duration_ns: Nanos) -> None:
        incarnation = self._incarnations[worker]
        if pid := incarnation.pid:
            incarnation.steward.freeze(pid, duration_ns)

    def clear_control_core(self) -> None:
        """Move the driver, and a Ray that is the run's own, off it. Until the run begins, they may as well use it."""
        workers = [incarnation.pid for incarnation in self._incarnations.values()]
        for process in [psutil.Process(), *with_descendants(self._ray_processes)]:
            if process.pid not in workers:
                pin(process.pid, self._site.cores.others)

    def keep_spare(self) -> None:
        """Have a process ready for the next replacement. Starting one and loading its kernels takes seconds."""
        if not self._spares:
            spare = self._actor_class.options(**on_host(self._home.id)).remote()
            spare.settle.remote(self._site)
            spare.warm_up.remote(self._plan)
            self._spares.append(spare)

    def close(self) -> None:
        """Workers that were told to leave get a moment to close their devices."""
        self._join_threads()
        for worker in self._incarnations:
            self.kill(worker)
        self._join_threads()
        self._spares.clear()  # Ray ends an actor that nothing refers to, and unlike `ray.kill` that never waits
        for steward in self._stewards.values():
            steward.close()
        if self._directory:
            self._directory.close()

    def _join_threads(self) -> None:
        deadline = time.monotonic() + 3
        for thread in self._threads:
            thread.join(max(0, deadline - time.monotonic()))

    def _mind(
        self,
        incarnation: _Incarnation,
        roster: Mapping[str, int],
        handover: Callable[[], Handover],
        earlier: _Incarnation | None,
    ) -> None:
        ray, roams = self._ray, self._postings[incarnation.worker].needs.roams
        try:
            if earlier:
                self._dismiss(earlier)
            search = roams and earlier is not None
            while True:
                try:
                    if search:
                        self._find_host(incarnation)
                    self._prepare(incarnation, roster, handover, earlier)
                    break
                except (_Abandoned, ray.exceptions.RayError):
                    if incarnation.unwanted or not roams or answers(incarnation.host.ip, incarnation.host.port):
                        raise
                    self._dismiss(incarnation)
                    incarnation.pid, search = None, True
            serving = incarnation.actor.serve.remote()
            if earlier and not roams:
                self.keep_spare()
            self._result(serving, incarnation)
        except (_Abandoned, ray.exceptions.RayActorError) as error:
            unborn = incarnation.pid is None and not isinstance(error, _Abandoned)
            incarnation.death = f"could not start: {str(error).strip().splitlines()[-1]}" if unborn else "died"
            self._dismiss(incarnation)
        except Exception as error:
            incarnation.death = f"could not run: {getattr(error, 'cause', error)!r}"
            self._dismiss(incarnation)

    def _find_host(self, incarnation: _Incarnation) -> None:
        """Waits for one for as long as it takes."""
        needs = self._postings[incarnation.worker].needs
        while not incarnation.unwanted:
            suitable = [host for host in cluster_hosts() if not needs.lacking(host)]
            if found := quickest(suitable, preferred=incarnation.host.id):
                incarnation.host, incarnation.description = found, {"host": None, "pid": None}
                return
            incarnation.description = {"host": None, "pid": None, "waiting_for": f"a host with {needs}"}
            time.sleep(_LOOK_EVERY_S)
        raise _Abandoned

    def _prepare(
        self,
        incarnation: _Incarnation,
        roster: Mapping[str, int],
        handover: Callable[[], Handover],
        earlier: _Incarnation | None,
    ) -> None:
        worker, host = incarnation.worker, incarnation.host
        config, (steward, site) = self._postings[worker], self._steward_of(host)
        actor, incarnation.steward = None, steward
        if host.id == self._home.id and not config.needs.resources:
            with suppress(IndexError):
                actor = self._spares.pop()
        actor = incarnation.actor = (
            actor or self._actor_class.options(**on_host(host.id, config.needs.resources)).remote()
        )
        if site is not self._site:
            site = self._result(site, incarnation, host)
        settling, given = actor.settle.remote(site), handover()
        name, pid, raylet_pid = self._result(settling, incarnation, host)
        steward.adopt(pid)
        incarnation.pid, incarnation.description = pid, {"host": name, "pid": pid}
        if steward is self._steward:
            with suppress(psutil.NoSuchProcess):
                self._raylets = self._raylets | {psutil.Process(raylet_pid)}
        # The one before may still hold the device, or the paths of the sockets.
        while earlier and earlier.steward is steward and (old := earlier.pid) and not steward.gone(old):
            self._check(incarnation, host)
            time.sleep(0.005 if steward is self._steward else 0.1)
        self._check(incarnation)
        attachment = self.attachment and replace(self.attachment, host=host.id, ip=host.ip, announce=None)
        preparing = actor.prepare.remote(self._plan, worker, roster, config, given, attachment)
        granted, endpoint = self._result(preparing, incarnation, host)
        incarnation.description = incarnation.description | {"granted": granted}
        with self._lock:
            self._check(incarnation)
            if self._directory:
                self._directory.enter(worker, endpoint)

    def _steward_of(self, host: ClusterHost) -> tuple[HostProcesses | RemoteHostProcesses, Any]:
        """With its site, or a Ray reference to that."""
        if host.id == self._home.id:
            return self._steward, self._site
        with self._lock:
            self._stewards = {key: steward for key, steward in self._stewards.items() if not steward.lost}
            if host.id not in self._stewards:
                self._stewards[host.id] = RemoteHostProcesses(host.id, self._upload)
            return self._stewards[host.id], self._stewards[host.id].site

    def _result(self, reference: Any, incarnation: _Incarnation, watched: ClusterHost | None = None) -> Any:
        while not self._ray.wait([reference], timeout=4 * _LOOK_EVERY_S)[0]:
            self._check(incarnation, watched)
        return self._ray.get(reference)

    def _check(self, incarnation: _Incarnation, watched: ClusterHost | None = None) -> None:
        if incarnation.unwanted or (
            watched and watched.id != self._home.id and not answers(watched.ip, watched.port, 3.5)
        ):
            raise _Abandoned

    def _dismiss(self, incarnation: _Incarnation) -> None:
        if pid := incarnation.pid:
            incarnation.steward.kill(pid)
        if incarnation.actor is not None and not (pid and incarnation.steward is self._steward):
            self._ray.kill(incarnation.actor)


@contextmanager
def ray_host(plan: Plan, worker_configs: Mapping[str, WorkerConfig]) -> Iterator[RayHost]:
    with ExitStack() as stack:
        stack.callback(pin, os.getpid(), frozenset(os.sched_getaffinity(0)))
        steward = stack.enter_context(closing(HostProcesses()))
        site = steward.open()
        # Ray starts this many processes ahead of need.
        ray_processes = stack.enter_context(embedded_ray(cpus=len(plan.workers)))
        yield stack.enter_context(closing(RayHost(plan, worker_configs, steward, site, ray_processes)))
