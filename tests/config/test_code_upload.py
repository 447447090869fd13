"""Which of the user's files go to the other hosts of a cluster."""

import subprocess
import sys

import pytest

from midstride import BadInput
from midstride.config.usercode import upload
from midstride.config.usercode.project import find_project

LIST_UPLOAD = "from midstride.config.usercode.upload import upload_for\nprint(*upload_for([]).files)"


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def python(*arguments):
    return subprocess.run([sys.executable, *arguments], capture_output=True, text=True, check=True).stdout


def test_the_users_code_travels_with_its_neighbours_and_no_library(tmp_path):
    files = {
        "main.py": f"import arms.left, numpy\n{LIST_UPLOAD}",
        "later.py": "",
        "arms/left.py": "",
        "arms/model.xml": "",
        "legs/__init__.py": "",
    }
    write(tmp_path, files | dict.fromkeys(["notes.txt", "arms/.secret", "runs/a.py", "legs/film.mp4"], ""))
    assert set(python(tmp_path / "main.py").split()) == {str(tmp_path / name) for name in files}


def test_an_id_that_the_calling_script_registers_can_be_made_from_the_upload_alone(tmp_path):
    script = """
import gymnasium, shutil, sys
from pathlib import Path
from midstride.config.usercode.upload import upload_for

home = Path(__file__).parents[1]
sys.path.append(str(home / "library"))
import rig
gymnasium.register("Rig-v0", entry_point="rig.envs:Rig")
upload = upload_for([])
shutil.rmtree(home / "library")
del sys.modules["rig"]
upload.unpack(home / "mirror").enter()
print(sys.modules[type(gymnasium.make("Rig-v0").unwrapped).__module__].__file__)
"""
    rig = "from gymnasium.envs.classic_control import PendulumEnv\nclass Rig(PendulumEnv): pass"
    write(tmp_path, {"scripts/main.py": script, "library/rig/__init__.py": "", "library/rig/envs.py": rig})
    assert python(tmp_path / "scripts/main.py").strip() == f"{tmp_path}/mirror{tmp_path}/library/rig/envs.py"


def test_data_goes_along_while_there_is_room_and_too_much_code_is_refused(tmp_path, monkeypatch):
    source = "FILES = 'small.csv', 'large.csv'"
    write(tmp_path, {"world.py": source, "small.csv": "1" * 50, "large.csv": "1" * 90})
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(upload, "imported_user_files", dict)
    project = find_project({"world": {"kind": "world.py:World"}}, tmp_path)
    monkeypatch.setattr(upload, "MOST_BYTES", len(source) + 100)
    assert set(upload.upload_for([project]).files) == {str(tmp_path / "world.py"), str(tmp_path / "small.csv")}
    monkeypatch.setattr(upload, "MOST_BYTES", len(source) - 1)
    with pytest.raises(BadInput, match=f"The code in {tmp_path} is over"):
        upload.upload_for([project])
