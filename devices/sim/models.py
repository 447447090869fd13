"""The bundled models for planning: step functions that numba can compile, and the worlds that they are exact for.

Each takes a state, an action and its world's parameters, and returns the next state, the reward, and whether the
episode terminated.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import gymnasium
from gymnasium.envs.classic_control import CartPoleEnv, MountainCarEnv

from midstride.devices.device import Device
from midstride.devices.sim.gym import GymDevice
from midstride.devices.sim.gym_variables import PASSIVE_WRAPPERS
from midstride.devices.sim.racecar import RaceCar, racecar
from midstride.devices.wrappers import UserDevice

Numbers = Sequence[float]


class BundledModel(NamedTuple):
    step: Callable[[Numbers, int, Numbers], tuple[Numbers, float, bool]]
    parameters: tuple[float, ...]


def cartpole(state: Numbers, action: int, parameters: Numbers) -> tuple[Numbers, float, bool]:
    """Gymnasium's CartPole, after Barto, Sutton and Anderson (1983). `_cartpole_parameters` lists the parameters."""
    gravity, pole_mass, mass, length, moment, push, step_s, euler, most_x, most_angle, alive, fallen = parameters
    x, speed, angle, spin = state
    cos, sin = math.cos(angle), math.sin(angle)
    force_per_mass = ((push if action == 1 else -push) + moment * spin * spin * sin) / mass
    spin_rate = (gravity * sin - cos * force_per_mass) / (length * (4 / 3 - pole_mass * cos * cos / mass))
    next_speed = speed + step_s * (force_per_mass - moment * spin_rate * cos / mass)
    next_spin = spin + step_s * spin_rate
    x += step_s * (speed if euler else next_speed)
    angle += step_s * (spin if euler else next_spin)
    fell = abs(x) > most_x or abs(angle) > most_angle
    return (x, next_speed, angle, next_spin), fallen if fell else alive, fell


def mountain_car(state: Numbers, action: int, parameters: Numbers) -> tuple[Numbers, float, bool]:
    """Gymnasium's MountainCar, after Moore (1990)."""
    push, gravity, fastest, left, right, goal, goal_speed = parameters
    x, speed = state
    speed = min(max(speed + (action - 1) * push - gravity * math.cos(3 * x), -fastest), fastest)
    x = min(max(x + speed, left), right)
    if x == left and speed < 0:
        speed = 0.0
    return (x, speed), -1.0, x >= goal and speed >= goal_speed


def bundled(device: Device) -> BundledModel | None:
    """The device's model, if there is one. It goes by the exact class: a subclass or a wrapper may behave otherwise."""
    plant = device.instance if isinstance(device, UserDevice) else device
    if type(plant) is RaceCar:
        return BundledModel(racecar, plant.parameters)
    if not isinstance(plant, GymDevice):
        return None
    env = plant.env
    while isinstance(env, gymnasium.Wrapper) and type(env) in PASSIVE_WRAPPERS:
        env = env.env
    if type(env) is CartPoleEnv:
        return BundledModel(cartpole, _cartpole_parameters(env))
    if type(env) is MountainCarEnv:
        track = (env.min_position, env.max_position, env.goal_position, env.goal_velocity)
        return BundledModel(mountain_car, (env.force, env.gravity, env.max_speed, *track))
    return None


def _cartpole_parameters(env: CartPoleEnv) -> tuple[float, ...]:
    body = (env.gravity, env.masspole, env.total_mass, env.length, env.polemass_length, env.force_mag)
    integration = (env.tau, env.kinematics_integrator == "euler")
    limits = (env.x_threshold, env.theta_threshold_radians)
    rewards = (0, -1) if env._sutton_barto_reward else (1, 1)
    return (*body, *integration, *limits, *rewards)
