"""`env=` of `eval` and `resume`. A run's folder keeps no Python object, so its environment is given again."""

from pathlib import Path

from gymnasium import Env

from midstride.config.load import draft
from midstride.config.worlds.given import KIND, MISSING, EnvironmentSource, GivenEnvironment, GivenSettings, world_table
from midstride.devices.spec import SpecDevice
from midstride.running.saved_runs.folders import read_device_spec
from midstride.running.setup import Setup
from midstride.runtime.errors import BadInput
from midstride.runtime.json_types import Tables
from midstride.runtime.storage.run_folder import EXPERIMENT


def environment_changes(folder: Path, env: EnvironmentSource | GivenEnvironment | None) -> Tables:
    """The changes, by dotted key, that put `env` into the run's experiment. Raises BadInput."""
    world = draft(folder / EXPERIMENT).tables.get("world", {})
    if env is None:
        if world.get("kind") == KIND and "factory" not in world:
            raise BadInput(MISSING)
        return {}
    if world.get("kind") != KIND:
        raise BadInput(f"{folder} was not trained on a Python object, and makes its own world. Leave out env=.")
    table = world_table(env)
    changes = {"world.given": table["given"]}
    if isinstance(env, Env) and world.get("options"):
        changes["world.options"] = {}  # they were the arguments of a factory
    return changes


def check_same_spaces(setup: Setup, folder: Path) -> None:
    """Raises BadInput if the environment that was given again has other spaces than the run was trained on."""
    if not (isinstance(setup.world, GivenSettings) and setup.world.given):
        return
    trained, given = SpecDevice(read_device_spec(folder)), SpecDevice(setup.device_spec)
    spaces = {
        "observation": (trained.observation_space, given.observation_space),
        "action": (trained.action_space, given.action_space),
    }
    for name, (then, now) in spaces.items():
        if then != now:
            raise BadInput(
                f"{folder} was trained on the {name} space {then}, and env= has {now}. "
                "Give the same environment, with the same wrappers."
            )
