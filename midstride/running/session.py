"""Carries a planned run to its end on either clock, and meanwhile writes its folder and calls its watcher."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace

import numpy as np

from midstride.config.experiment import TAIL_SHARES
from midstride.config.usercode.upload import upload_for
from midstride.deploy.ray_host import RayHost, ray_host
from midstride.devices.totals import DEVICE_COUNT
from midstride.running.ending.device_janitor import claiming, device_janitor
from midstride.running.ending.signals import (
    pausing_before_suspension,
    stopping_on_signals,
)
from midstride.running.ending.verdict import failure
from midstride.running.plan import PlanBuilder
from midstride.running.recording import RecordingWriter
from midstride.running.summary import summarise
from midstride.runtime.clocks.virtual import VirtualHost
from midstride.runtime.clocks.wall import WallLoop
from midstride.runtime.durations import NEVER, SECOND, nanos
from midstride.runtime.errors import BadInput, explain
from midstride.runtime.node import DRIVER, Context, Handover, NodeSpec, Plan
from midstride.runtime.slow_calls import CLOSE_NS, limit_ns
from midstride.runtime.storage.run_folder import ARM_REQUEST, read_summary
from midstride.runtime.storage.store import Store
from midstride.runtime.storage.summary import Summary
from midstride.runtime.supervision.liveness import Host
from midstride.runtime.supervisor import Status, Supervisor

Watcher = Callable[["Session"], None]
"""Called in the caller's thread a few times a second, off the control path."""
_LOOK_EVERY_S = 0.1
_WRITE_EVERY_S = 0.5
_EARLY_WRITE_S = 3.0
"""How long to wait for the disk before the workers are shut down."""
_LAST_WRITE_S = 30.0
"""How long to wait for the disk at the very end."""
_EVENTS_PER_SLICE = 200
_QUICK_CLOSE_S = 1.0


class Session:
    """One `run`, `resume` or `eval`, from start to end.

    A watcher may read `store`, and call `summary`, `stop`, `pause` and `arm`.
    """

    def __init__(self, builder: PlanBuilder, store: Store, watch: Watcher) -> None:
        experiment = builder.setup.experiment
        self.builder = builder
        self.store = store
        self._watch = watch
        self._experiment = experiment
        self._plan = builder.plan(store.metrics.counts["steps"])
        self._recording = None
        if store.folder:
            self._recording = RecordingWriter(store, store.folder, builder.setup, self._plan)
            self._plan = self._recording.plan
        faults = [fault.fault(experiment.run) for fault in experiment.faults]
        thrifty = experiment.run.clock == "virtual" and not faults
        checkpoint_ns = nanos(experiment.run.checkpoint_every)
        self._hardware = builder.setup.moves_hardware
        self._supervisor = Supervisor(
            self._plan, store, faults, checkpoint_ns, thrifty, self._hardware, self._find_failure
        )
        self._last_power: str | None = None
        self._written_halt: int | None = None
        """The halt that summary.json shows, which is the one that `midstride arm` answers."""
        self._host: Host | None = None
        self.over = False
        """True only in the last call to a watcher."""
        self._began_s = time.monotonic() - store.metrics.counts["wall_ns"] / SECOND
        self.stop = self._supervisor.request_stop
        self.arm = self._supervisor.request_arming
        self.pause = self._supervisor.request_pause
        self.inject = self._supervisor.request_fault
        if store.folder:  # 0.2.0 kept the device's totals in the summary alone
            for name, total in read_summary(store.folder).get("device", {}).items():
                if isinstance(total, int | float):
                    store.metrics.counts.setdefault(f"{DEVICE_COUNT}{name}", total)  # type: ignore[arg-type]
        self._first_summary = self.summary()

    def summary(self) -> Summary:
        return summarise(self._supervisor, self._host, self.store, time.monotonic() - self._began_s, self._last_power)

    def complete(self) -> bool:
        """Run to the end, and say whether everything reached the disk."""
        self._take_arm_request()  # one left from before this run must not arm it later
        self._flush()
        with stopping_on_signals(self.stop):
            try:
                if self._experiment.run.clock == "virtual":
                    self._run_on_virtual_clock()
                else:
                    self._run_on_wall_clock()
            except BaseException as error:
                if not self._supervisor.over:
                    self._supervisor.abandon(explain(error))
                raise
            finally:
                saved = self._write_last()
        self.over = True
        if self._supervisor.refusal and self.store.metrics.counts["steps"] == self._first_summary["steps"]:
            raise BadInput(self._supervisor.refusal)  # some mistakes show only at the first reset or step
        return saved

    def _find_failure(self, outcome: Status) -> str | None:
        """The supervisor asks this when the run has reached its length, or was stopped."""
        fault = self.store.metrics.gauges.get("world", {}).get("fault", "")
        before = self._first_summary.copy()
        before["samples"] = self._supervisor.backlog.first_samples or 0
        learning = self.builder.evaluating is None
        return failure(self.builder.setup, before, self.summary(), fault, outcome == "stopped", learning)

    def _with_supervisor(self, host: Host) -> Plan:
        """The plan, with the nodes that live in the driver."""
        self._host = host
        recording = self._recording

        def attach(context: Context, _: Handover) -> Supervisor:
            return self._supervisor.attach(recording.ordering(context) if recording else context, host)

        heard = ("reports", "checkpoints")
        nodes = {"supervisor": NodeSpec(DRIVER, heard, ("orders",), attach, NEVER)}
        if recording:
            nodes["recorder"] = NodeSpec(DRIVER, heard, (), lambda *_: recording.recorder, NEVER)
        return replace(self._plan, nodes={**self._plan.nodes, **nodes})

    def _flush(self, last: bool = False) -> bool:
        """Write the recording, the results and the summary. Returns whether all reached the disk."""

        def record_and_summarise() -> Summary:
            if self._recording:
                self._recording.write(last)
            summary = self.summary()
            if summary["halt_number"] != self._written_halt:
                self._take_arm_request()  # it was made before anyone could know of this halt
                self._written_halt = summary["halt_number"]
            return summary

        return self.store.flush(record_and_summarise)

    def _tail_sampler(self) -> Callable[[], int] | None:
        """A function that draws a command's extra delay in nanoseconds, from the quantiles in `virtual.tail`."""
        tail_s = self._experiment.virtual.tail
        if not tail_s:
            return None
        rng = self._plan.rng("tail", 0)
        shares = np.array([0.5, *TAIL_SHARES])
        extras_s = np.array([0, *tail_s])
        return lambda: nanos(float(np.interp(rng.random(), shares, extras_s)))

    def _run_on_virtual_clock(self) -> None:
        host = VirtualHost(nanos(self._experiment.virtual.link), self._tail_sampler())
        looked_s = written_s = recorded_s = time.monotonic()
        try:
            host.boot(self._with_supervisor(host), self._supervisor.roster)
            while not self._supervisor.over:
                host.advance(_EVENTS_PER_SLICE)
                now_s = time.monotonic()
                if now_s - looked_s > _LOOK_EVERY_S:
                    looked_s = now_s
                    self._watch(self)
                if now_s - written_s > 2 * _WRITE_EVERY_S or self.store.injected:
                    written_s = recorded_s = now_s
                    self._flush()
                elif self._recording and (self._recording.behind or now_s - recorded_s > _WRITE_EVERY_S):
                    recorded_s = now_s
                    self._recording.write(last=False)  # far cheaper than a checkpoint
        finally:
            host.close()

    def _run_on_wall_clock(self) -> None:
        """Supervising and writing have threads of their own, so neither waits for the terminal or the other."""
        supervisor = self._supervisor
        with (
            self._guarding_hardware(),
            ExitStack() as outermost,
            ray_host(
                self._plan, self.builder.worker_configs(self._plan), lambda: upload_for([self.builder.setup.project])
            ) as host,
        ):
            loop = WallLoop(DRIVER, self._with_supervisor(host), supervisor.roster, host.sockets, host.attachment)
            outermost.callback(loop.close)  # only once the workers have read the order to leave
            supervising = threading.Thread(target=self._supervise, args=(loop,), name="supervisor", daemon=True)
            supervising.start()
            threading.Thread(target=self._keep_writing, name="store", daemon=True).start()
            try:
                while supervisor.status == "starting" and supervising.is_alive():
                    self._look(host)
                    supervising.join(0.02)
                host.clear_control_core()
                if supervising.is_alive():
                    host.keep_spare()
                while supervising.is_alive():
                    self._look(host)
                    supervising.join(_LOOK_EVERY_S)
            finally:
                self.stop()
                supervising.join()
                self._write_last(_EARLY_WRITE_S, last=False)  # Ray can end this process while it shuts down
                self._await_closing(host)

    def _look(self, host: RayHost) -> None:
        self._collect_output(host)
        self._watch(self)

    def _collect_output(self, host: RayHost) -> None:
        if output := host.take_output():
            self.store.metrics.printed.append(output)

    def _await_closing(self, host: RayHost) -> None:
        """A device's `close` may take seconds, to park an arm. All else is saved by now."""
        world = self._plan.nodes["world"].worker
        if self.store.metrics.gauges.get("world", {}).get("done") and not host.has_ended(world, _QUICK_CLOSE_S):
            self.store.notice("Waiting for the device to close.")
            limit_s = limit_ns(CLOSE_NS, self._experiment.run.patience) / SECOND
            deadline_s = time.monotonic() + limit_s
            while not host.has_ended(world, _LOOK_EVERY_S):
                self._look(host)
                if time.monotonic() > deadline_s:
                    self.store.notice(
                        f"The device did not close in {limit_s:g}s. If it needs longer, raise run.patience."
                    )
                    break
        if self._supervisor.status != "failed" and (error := host.error_of(world)):
            self.store.notice(f"While closing the device, the {world} {error}")
        self._collect_output(host)

    @contextmanager
    def _guarding_hardware(self) -> Iterator[None]:
        """Within the block, hardware is halted when this process is suspended or killed."""
        if not self._hardware:
            yield
            return
        with (
            pausing_before_suspension(self.pause, self._supervisor.pause_pending),
            device_janitor(self.builder.setup.world, self._note_power) as claim,
        ):
            self._plan = claiming(self._plan, claim)
            yield

    def _note_power(self, power: str | None) -> None:
        self._last_power = power

    def _supervise(self, loop: WallLoop) -> None:
        try:
            loop.link()
            loop.worker.start(Handover())
            loop.serve()
        except Exception as error:
            self._supervisor.abandon(explain(error))

    def _keep_writing(self) -> None:
        while not self._supervisor.over:
            self._flush()
            if self._take_arm_request() and self._written_halt is not None:
                self.arm(self._written_halt)
            time.sleep(_WRITE_EVERY_S)

    def _take_arm_request(self) -> bool:
        """Remove the file that `midstride arm` leaves, and say whether there was one."""
        with suppress(OSError):
            if self.store.folder:
                (self.store.folder / ARM_REQUEST).unlink()
                return True
        return False

    def _write_last(self, patience_s: float = _LAST_WRITE_S, last: bool = True) -> bool:
        """Flush in a thread, so that a stalled disk cannot keep the process for ever."""
        self.store.injected.clear()
        outcome = []
        writing = threading.Thread(target=lambda: outcome.append(self._flush(last)), daemon=True)
        writing.start()
        writing.join(patience_s)
        return any(outcome)
