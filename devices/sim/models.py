"""The bundled models: step functions that numba can compile, and the worlds that they are exact for."""

import math
from collections.abc import Callable
from typing import Any

import gymnasium
from gymnasium.envs.classic_control import CartPoleEnv, MountainCarEnv
from gymnasium.wrappers import OrderEnforcing, PassiveEnvChecker, RecordEpisodeStatistics, TimeLimit

from midstride.devices.device import Device
from midstride.devices.sim.gym import GymDevice
from midstride.devices.sim.racecar import RaceCar, racecar
from midstride.devices.wrappers import UserDevice

BYSTANDERS = (OrderEnforcing, PassiveEnvChecker, RecordEpisodeStatistics, TimeLimit)
"""The wrappers that change no observation, action, reward or termination."""


def cartpole(state: Any, action: int, parameters: Any) -> tuple[tuple[float, float, float, float], float, bool]:
    gravity, pole_mass, mass, length, moment, push, step_s, euler, most_x, most_angle, alive, fallen = parameters
    x, speed, angle, spin = state
    cos, sin = math.cos(angle), math.sin(angle)
    shove = ((push if action == 1 else -push) + moment * spin * spin * sin) / mass
    spin_rate = (gravity * sin - cos * shove) / (length * (4 / 3 - pole_mass * cos * cos / mass))
    next_speed, next_spin = speed + step_s * (shove - moment * spin_rate * cos / mass), spin + step_s * spin_rate
    x += step_s * (speed if euler else next_speed)
    angle += step_s * (spin if euler else next_spin)
    fell = abs(x) > most_x or abs(angle) > most_angle
    return (x, next_speed, angle, next_spin), fallen if fell else alive, fell


def mountain_car(state: Any, action: int, parameters: Any) -> tuple[tuple[float, float], float, bool]:
    push, gravity, fastest, left, right, goal, goal_speed = parameters
    x, speed = state
    speed = min(max(speed + (action - 1) * push - gravity * math.cos(3 * x), -fastest), fastest)
    x = min(max(x + speed, left), right)
    if x == left and speed < 0:
        speed = 0.0
    return (x, speed), -1.0, x >= goal and speed >= goal_speed


def bundled(device: Device) -> tuple[Callable[..., Any], tuple[float, ...]] | None:
    """The step function and its parameters, by the exact class: a subclass or a wrapper may behave otherwise."""
    plant = device.instance if isinstance(device, UserDevice) else device
    if type(plant) is RaceCar:
        return racecar, plant.parameters
    env: Any = plant.env if isinstance(plant, GymDevice) else None
    while isinstance(env, gymnasium.Wrapper) and type(env) in BYSTANDERS:
        env = env.env
    if type(env) is CartPoleEnv:
        body = env.gravity, env.masspole, env.total_mass, env.length, env.polemass_length, env.force_mag
        limits, rewards = (
            (env.x_threshold, env.theta_threshold_radians),
            (0, -1) if env._sutton_barto_reward else (1, 1),
        )
        return cartpole, (*body, env.tau, env.kinematics_integrator == "euler", *limits, *rewards)
    if type(env) is MountainCarEnv:
        track = env.min_position, env.max_position, env.goal_position, env.goal_velocity
        return mountain_car, (env.force, env.gravity, env.max_speed, *track)
    return None
