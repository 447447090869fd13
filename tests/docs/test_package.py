import subprocess
import sys
import zipfile
from pathlib import Path

import midstride

from support.toys import play

ROOT = Path(__file__).parents[2]


def test_the_wheel_built_from_the_sdist_holds_every_layer_under_midstride(tmp_path):
    subprocess.run([sys.executable, "-m", "build", "-n", "-o", tmp_path, ROOT], check=True, capture_output=True)
    names = zipfile.ZipFile(next(tmp_path.glob("*.whl"))).namelist()
    assert {name.split("/")[0].split("-")[0] for name in names} == {"midstride"}
    for layer in ("runtime", "devices", "actors", "learners", "deploy", "examples"):
        sources = [path for path in (ROOT / layer).rglob("*.*") if path.suffix in (".py", ".toml", ".h", ".ino")]
        assert {f"midstride/{path.relative_to(ROOT)}" for path in sources} <= set(names)


def test_importing_midstride_is_light():
    code = "import sys, midstride; print(*{'numpy', 'numba', 'ray', 'pydantic', 'rich'} & set(sys.modules))"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout == "\n"


def test_every_public_name_is_a_class_or_a_function():
    assert all(callable(getattr(midstride, name)) for name in dir(midstride))


def test_the_example_agent_learns():
    returns = play(None, "own-agent", episodes=400).returns
    assert sum(returns[-50:]) > 3 * sum(returns[:50])
