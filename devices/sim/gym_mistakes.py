"""Names the usual mistakes in a Gymnasium environment, each with its fix and its place in the author's code."""

import inspect
import traceback
import warnings
from collections.abc import Iterator
from contextlib import suppress
from typing import Literal

import gymnasium
import numpy as np
from gymnasium.spaces import Dict, Tuple
from gymnasium.utils.passive_env_checker import check_action_space, check_observation_space

from midstride.devices.device import AnySpace, GymEnv, SpaceValue
from midstride.devices.spaces import observation_copier
from midstride.runtime.errors import BadInput

Method = Literal["reset", "step"]
_CONTRACTS = {
    "reset": "must return the observation and a dict: `return observation, {}`.",
    "step": (
        "must return five values: `return observation, reward, terminated, truncated, info`. "
        "The old `done` is `terminated`, or `truncated` if a time limit ended the episode."
    ),
}
_SIGNATURE = (
    "must take a seed: write `def reset(self, *, seed=None, options=None)`, and call `super().reset(seed=seed)`."
)


def check_spaces(env: GymEnv) -> None:
    for name, check in (("observation_space", check_observation_space), ("action_space", check_action_space)):
        try:
            with warnings.catch_warnings(action="ignore"):  # its warnings are about style
                check(getattr(env, name))
        except (AttributeError, AssertionError, TypeError) as error:
            raise BadInput(
                f"{type(env.unwrapped).__name__} has no usable {name}: {str(error).rstrip('.')}. "
                f"Set self.{name} in __init__, to a Box or another of gymnasium.spaces."
            ) from None


def check_result(env: GymEnv, method: Method, result: object, space: AnySpace) -> None:
    """Raises BadInput unless `result` is what the method must return, with an observation that fits `space`."""
    count = 2 if method == "reset" else 5
    if not isinstance(result, tuple | list) or len(result) != count:
        found = f"{len(result)} values" if isinstance(result, tuple) else f"a single {type(result).__name__}"
        raise _mistake(env, method, f"returned {found}. It {_CONTRACTS[method]}")
    if method == "reset" and not isinstance(result[1], dict | None):
        raise _mistake(env, method, f"returned no dict. It {_CONTRACTS[method]}")
    for problem in _misfits(space, result[0], "observation"):
        raise _mistake(env, method, f"returned a wrong {problem}")
    for name, flag in zip(("terminated", "truncated"), result[2:4], strict=False):
        if np.size(flag) != 1 or isinstance(flag, dict):
            raise _mistake(env, method, f"returned {flag!r:.80} as `{name}`. Return one True or False.")


def reward_of(env: GymEnv, reward: SpaceValue) -> float:
    """An array of one number will do. Raises BadInput for what is not one number."""
    with suppress(TypeError, ValueError):
        return float(np.asarray(reward).item())
    raise _mistake(env, "step", f"returned the reward {reward!r:.80}. Return one number, such as 0.0.")


def refuse_old_api(env: GymEnv, method: Method, error: Exception) -> None:
    """Raises BadInput if `error`, from a call of this method, comes of the API that Gym had before 0.26.

    A wrapper that unpacks the result fails before `check_result` can see it.
    """
    callers = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    raised_by = callers[-1].f_locals.get("self")
    by_wrapper = isinstance(raised_by, gymnasium.Wrapper) and callers[-1].f_code.co_name == method
    by_the_call_itself = len(callers) == 1
    if not (by_wrapper or by_the_call_itself):
        return
    beneath = raised_by.env if isinstance(raised_by, gymnasium.Wrapper) else env
    text = str(error)
    if method == "reset" and "unexpected keyword argument" in text and ("'seed'" in text or "'options'" in text):
        raise _mistake(beneath, method, _SIGNATURE, at_return=False) from None
    if "unpack" in text:
        if method == "step" and "(expected 4" in text and isinstance(raised_by, gymnasium.Wrapper):
            raise _mistake(raised_by, method, f"unpacks four values. It gets five, and {_CONTRACTS[method]}") from None
        raise _mistake(beneath, method, _CONTRACTS[method]) from None


def _misfits(space: AnySpace, value: SpaceValue, place: str) -> Iterator[str]:
    """Values outside a Box's bounds pass, as they do in a user's own script."""
    if isinstance(space, Dict):
        for key, part in space.items():
            try:
                item = value[key]
            except (LookupError, TypeError):
                found = f"its keys are {list(value)}" if isinstance(value, dict) else f"it is a {type(value).__name__}"
                yield f"{place}: {found}, but observation_space has the key {key!r}. Return a dict with that key."
            else:
                yield from _misfits(part, item, f"{place}[{key!r}]")
    elif isinstance(space, Tuple):
        if not isinstance(value, tuple | list | np.ndarray) or len(value) != len(space):
            yield f"{place}: {value!r:.80}. Return a tuple of {len(space)}, as observation_space declares."
        else:
            for index, (part, item) in enumerate(zip(space, value, strict=True)):
                yield from _misfits(part, item, f"{place}[{index}]")
    elif value is None and space.shape != (0,):
        yield f"{place}: None. Return a member of {space}."
    else:
        try:
            observation_copier(space)(value)
        except BadInput as error:
            yield f"{place}. {error}"
        except (TypeError, ValueError):
            yield f"{place}: {value!r:.80}. Return a member of {space}."


def _mistake(env: GymEnv, method: Method, problem: str, at_return: bool = True) -> BadInput:
    """It blames the outermost layer that is not one of Gymnasium's wrappers."""
    while isinstance(env, gymnasium.Wrapper) and getattr(type(env), method).__module__.startswith("gymnasium."):
        env = env.env
    function = inspect.unwrap(getattr(type(env), method))
    place = ""
    with suppress(OSError, TypeError):  # a class from a console has no source
        lines, number = inspect.getsourcelines(function)
        if at_return:
            number += max((index for index, line in enumerate(lines) if line.split()[:1] == ["return"]), default=0)
        place = f" ({inspect.getfile(function)}, line {number})"
    return BadInput(f"{type(env).__name__}.{method}{place} {problem}")
