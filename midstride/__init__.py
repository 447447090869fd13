"""Agents that learn while the world keeps moving.

Names are imported on first use, since every worker that starts pays for this module.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from midstride.actors.policy import Policy as Policy
    from midstride.actors.policy import Problem as Problem
    from midstride.commands.doctor import check_device as check_device
    from midstride.commands.doctor import doctor as doctor
    from midstride.commands.export import export as export
    from midstride.commands.export import load_policy as load_policy
    from midstride.commands.init import init as init
    from midstride.commands.read import read as read
    from midstride.commands.replay import replay as replay
    from midstride.commands.sweep import sweep as sweep
    from midstride.deploy.cluster.commands import head as head
    from midstride.deploy.cluster.commands import join as join
    from midstride.devices.device import Device as Device
    from midstride.devices.device import DeviceFault as DeviceFault
    from midstride.devices.device import Sample as Sample
    from midstride.drills.drilling import drill as drill
    from midstride.gym_env.env import make_env as make_env
    from midstride.learners.learner import Agent as Agent
    from midstride.learners.learner import Learner as Learner
    from midstride.reports.page import report as report
    from midstride.running.api import arm as arm
    from midstride.running.api import eval as eval
    from midstride.running.api import resume as resume
    from midstride.running.api import run as run
    from midstride.running.launch import Result as Result
    from midstride.runtime.errors import BadInput as BadInput
    from midstride.runtime.errors import RunFailed as RunFailed
    from midstride.runtime.experience import Choice as Choice
    from midstride.runtime.experience import Transition as Transition
    from midstride.studies import study as study

_EXPORTS = {
    "actors.policy": "Policy Problem",
    "commands.doctor": "check_device doctor",
    "deploy.cluster.commands": "head join",
    "devices.device": "Device DeviceFault Sample",
    "drills.drilling": "drill",
    "gym_env.env": "make_env",
    "commands.export": "export load_policy",
    "learners.learner": "Agent Learner",
    "commands.read": "read",
    "commands.replay": "replay",
    "reports.page": "report",
    "running.api": "arm eval resume run",
    "running.launch": "Result",
    "runtime.errors": "BadInput RunFailed",
    "runtime.experience": "Choice Transition",
    "studies": "study",
    "commands.sweep": "sweep",
    "commands.init": "init",
}
_HOMES = {name: module for module, names in _EXPORTS.items() for name in names.split()}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'midstride' has no attribute {name!r}")
    return getattr(import_module(f"midstride.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted(_HOMES)
