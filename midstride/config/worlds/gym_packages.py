"""What to tell a user whose Gymnasium id is unknown because nothing has imported the package that registers it."""

import re

_PACKAGES = {
    r"dm_control/|bsuite/": "shimmy",
    r"ALE/|\w+NoFrameskip-": "ale_py",
    r"MiniGrid-|BabyAI-": "minigrid",
    r"MiniWorld-": "miniworld",
    r"(highway|merge|roundabout|parking|intersection|racetrack|two-way|u-turn|exit)-": "highway_env",
    r"(Point|Ant)Maze_|Fetch[A-Z]|Hand[A-Z]|AdroitHand|FrankaKitchen": "gymnasium_robotics",
    r"Panda[A-Z]": "panda_gym",
    r"Meta-World/": "metaworld",
    r"MinAtar/": "minatar",
}
"""The packages whose ids do not begin with their own name."""


def package_of(env_id: str) -> str | None:
    """The package that is likely to register this id."""
    for pattern, package in _PACKAGES.items():
        if re.match(pattern, env_id):
            return package
    namespace, slash, _ = env_id.partition("/")
    return namespace if slash and namespace.isidentifier() else None


def how_to_name(env_id: str) -> str:
    package = package_of(env_id)
    if package:
        return f"Install the package that registers it, and name that first: `{package}:{env_id}`."
    return (
        f"If a package registers it, name that first: `PACKAGE:{env_id}`. "
        "Your own is `file.py:Id`, where that file calls gymnasium.register."
    )
