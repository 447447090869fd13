"""What `eval` and `init` print when they are done."""

import shlex
from collections.abc import Sequence
from math import fsum
from pathlib import Path

from midstride.runtime.json_types import JsonObject
from midstride.runtime.storage.summary import Summary, reward_per_second


def evaluation_as_json(summary: Summary, returns: Sequence[float]) -> JsonObject:
    return {
        "mean_return": fsum(returns) / len(returns) if returns else None,
        "returns": returns,
        "reward_per_s": reward_per_second(summary),
        "status": summary["status"],
        "episodes": summary["episodes"],
        "steps": summary["steps"],
        "world_seconds": summary["world_seconds"],
        "on_time": summary["on_time"],
        "reaction_us": summary["reaction_us"],
        "checkpoint": summary["checkpoint"],
        "weights_sha256": summary["weights_sha256"],
    }


def describe_evaluation(summary: Summary, returns: Sequence[float]) -> str:
    if not returns:
        outcome = f"No episode ended. Reward per second: {reward_per_second(summary):.5g}."
    elif len(returns) == 1:
        outcome = f"Return {returns[0]:.5g} in one episode."
    else:
        mean = fsum(returns) / len(returns)
        outcome = f"Mean return {mean:.5g} over {len(returns)} episodes, from {min(returns):.5g} to {max(returns):.5g}."
    return f"Evaluated {summary['checkpoint']}. Weights' SHA-256: {summary['weights_sha256']}\n{outcome}"


def next_steps_after_init(paths: Sequence[Path], emulator: bool) -> str:
    """`paths` are the files written: the experiment, a robot's task, and an Arduino's sketch and header."""
    experiment = paths[0]
    is_robot = experiment.stem == "robot"
    has_firmware = paths[-1].suffix == ".h"
    target = shlex.quote(str(experiment))
    steps = []
    if has_firmware and not emulator:
        steps.append(f"set the pins in {paths[-2]}, and upload it")
    if is_robot:
        steps.append(f"edit the reward in {paths[1]}, and check the limits in {experiment}")
    steps.append(f"midstride doctor {target}")
    steps.append(f"midstride run {target} --arm" if is_robot else f"midstride run {target}")
    return "\n  ".join([f"Wrote {', '.join(map(str, paths))}. Next:", *steps])
