"""Agents that learn while the world keeps moving.

Names are imported on first use, since every worker that starts pays for this module.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from midstride.actors.policy import Policy as Policy
    from midstride.actors.policy import Problem as Problem
    from midstride.commands.doctor import check_device as check_device
    from midstride.commands.doctor import doctor as doctor
    from midstride.commands.evaluate import eval as eval
    from midstride.commands.export import export as export
    from midstride.commands.init import init as init
    from midstride.commands.park import park as park
    from midstride.commands.read import read as read
    from midstride.commands.replay import replay as replay
    from midstride.commands.sweep import sweep as sweep
    from midstride.commands.trained_policy import load_policy as load_policy
    from midstride.config.builtin_agents import builtin_agent as builtin_agent
    from midstride.deploy.cluster.commands import head as head
    from midstride.deploy.cluster.commands import join as join
    from midstride.devices.device import Device as Device
    from midstride.devices.device import DeviceFault as DeviceFault
    from midstride.devices.device import Sample as Sample
    from midstride.drills.drilling import drill as drill
    from midstride.gym_env.env import make_env as make_env
    from midstride.learners.builder import AgentBuilder as AgentBuilder
    from midstride.learners.learner import Agent as Agent
    from midstride.learners.learner import Learner as Learner
    from midstride.learners.wrappers import AgentWrapper as AgentWrapper
    from midstride.learners.wrappers import LearnerWrapper as LearnerWrapper
    from midstride.learners.wrappers import PolicyWrapper as PolicyWrapper
    from midstride.reports.page import report as report
    from midstride.running.api import arm as arm
    from midstride.running.api import resume as resume
    from midstride.running.api import run as run
    from midstride.running.launch import Result as Result
    from midstride.runtime.errors import BadInput as BadInput
    from midstride.runtime.errors import RunFailed as RunFailed
    from midstride.runtime.experience import Choice as Choice
    from midstride.runtime.experience import Transition as Transition
    from midstride.studies.conduct import study as study

_MODULE_OF = {
    "Policy": "actors.policy",
    "Problem": "actors.policy",
    "check_device": "commands.doctor",
    "doctor": "commands.doctor",
    "eval": "commands.evaluate",
    "export": "commands.export",
    "init": "commands.init",
    "park": "commands.park",
    "read": "commands.read",
    "replay": "commands.replay",
    "sweep": "commands.sweep",
    "load_policy": "commands.trained_policy",
    "builtin_agent": "config.builtin_agents",
    "head": "deploy.cluster.commands",
    "join": "deploy.cluster.commands",
    "Device": "devices.device",
    "DeviceFault": "devices.device",
    "Sample": "devices.device",
    "drill": "drills.drilling",
    "make_env": "gym_env.env",
    "AgentBuilder": "learners.builder",
    "Agent": "learners.learner",
    "Learner": "learners.learner",
    "AgentWrapper": "learners.wrappers",
    "LearnerWrapper": "learners.wrappers",
    "PolicyWrapper": "learners.wrappers",
    "report": "reports.page",
    "arm": "running.api",
    "resume": "running.api",
    "run": "running.api",
    "Result": "running.launch",
    "BadInput": "runtime.errors",
    "RunFailed": "runtime.errors",
    "Choice": "runtime.experience",
    "Transition": "runtime.experience",
    "study": "studies.conduct",
}


def __getattr__(name: str) -> object:
    if name not in _MODULE_OF:
        raise AttributeError(f"module 'midstride' has no attribute {name!r}")
    return getattr(import_module(f"midstride.{_MODULE_OF[name]}"), name)


def __dir__() -> list[str]:
    return sorted(_MODULE_OF)
