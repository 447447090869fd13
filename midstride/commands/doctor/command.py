"""`doctor`: the world's own checks, then the machine's timer, then the agent."""

from collections.abc import Mapping

from midstride.commands import doctor_pipeline
from midstride.commands.doctor.checkup import Checkup
from midstride.commands.doctor.device import check_own_or_simulated
from midstride.commands.doctor.robot import check_robot
from midstride.commands.doctor.timing import paced, percentiles_us
from midstride.config.load import Target, draft
from midstride.config.worlds.robots import RobotSettings
from midstride.running.prepare import Setup, check_world, set_up
from midstride.running.stage_groups import check_speed, time_layers
from midstride.runtime.durations import MILLISECOND
from midstride.runtime.errors import BadInput

_TIMER_TICKS = 300


def doctor(target: Target, *, set: Mapping[str, object] | None = None, arm: bool = False) -> Checkup:
    """Check an experiment's world and agent on this machine. `set` changes keys, as for `run`.

    Only with `arm` is a user's own hardware reset and sent its safe action, to check its calls.
    """
    drafted = draft(target, set)
    world = check_world(drafted)
    checkup = Checkup()
    period_s: float | None
    if isinstance(world, RobotSettings):
        check_robot(checkup, world)
        period_s = world.period_s
    else:
        period_s = check_own_or_simulated(checkup, world, arm)
    world_is_usable = checkup.ok
    _check_timer(checkup, period_s)
    if world_is_usable:
        with set_up(drafted) as setup:
            checkup.add("agent", f"{setup.experiment.agent.kind} fits, with a state of {setup.problem.state_size}")
            _check_pipeline(checkup, setup)
    return checkup


def _check_timer(checkup: Checkup, period_s: float | None) -> None:
    jitter_us = percentiles_us([call.late_ns for call in paced(lambda: None, MILLISECOND, _TIMER_TICKS)])
    checkup.figures["timer_jitter_us"] = jitter_us
    fix = ""
    if period_s and jitter_us["p99"] / 1e6 > period_s / 2:
        fix = "Close busy programs, choose the performance CPU governor, or lengthen the period."
    checkup.add("timer jitter", f"p50 {jitter_us['p50']:.0f} µs, p99 {jitter_us['p99']:.0f} µs", fix)


def _check_pipeline(checkup: Checkup, setup: Setup) -> None:
    found = doctor_pipeline.measure(setup)
    if found:
        checkup.figures["pipeline"] = found
        layers = ", ".join(f"{layer_us:.4g}" for layer_us in found["layers_us"])
        checkup.add("network", f"its layers take {layers} µs, and a message {found['link_us']:.4g} µs")
        checkup.add("pipeline", found["text"])
    if setup.pipeline:
        try:
            check_speed(setup.pipeline, setup.experiment, time_layers(setup.pipeline))
        except BadInput as error:
            problem, _, fix = str(error).partition(". ")
            checkup.add("layer time", problem, fix)
