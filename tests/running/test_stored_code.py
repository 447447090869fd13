"""A run's folder keeps the user's code, and knows when their project has changed."""

import json
import shutil
import sys

import numpy as np
import pytest

import midstride
from midstride import BadInput
from midstride.config.load import draft
from midstride.running.prepare import set_up
from midstride.running.saved_runs import stored_code
from midstride.running.saved_runs.folders import trained

from support.recorded import midstride_command

WORLD = '''
"""Pays what the helper says for each step, and ends after ten."""
import numpy as np
from gymnasium.spaces import Box
from midstride import Sample

class Steady:
    observation_space, action_space, period_s, hardware = Box(-9, 9, (1,)), Box(-1, 1, (1,)), 0.01, False

    def reset(self, now, rng):
        self.steps = -1

    def write(self, now, action):
        pass

    def read(self, now):
        import pay
        self.steps += 1
        return Sample(np.float32([self.steps / 10]), pay.amount(), truncated=self.steps == 10)

    def halt(self):
        pass
'''
PAY = """
import json
from pathlib import Path

def amount():
    return json.loads(Path(__file__).with_name("rates.json").read_text())["step"]
"""
EXPERIMENT = """
[world]
kind = "world.py:Steady"
[perception]
function = "eyes.py:see"
[agent]
hidden = 8
batch = 4
warmup = 5
updates_per_step = 1
[run]
clock = "virtual"
"""
READS_ON_IMPORT = "RATE = float(open('ra' + 'te.txt').read())\ndef amount():\n    return RATE\n"
QUIET = {"quiet": True}


@pytest.fixture
def project(tmp_path):
    (root := tmp_path / "project").mkdir()
    files = {"world.py": WORLD, "pay.py": PAY, "rates.json": '{"step": 2}', "experiment.toml": EXPERIMENT}
    files |= {"eyes.py": "def see(it):\n    return it * 3\n", "secrets.py": "KEY = 1\n", "notes.txt": "mine"}
    for name, text in files.items():
        (root / name).write_text(text)
    midstride.run(root / "experiment.toml", episodes=3, out=root / "runs/a", **QUIET)
    return root


def edit(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


def returns(folder, **options):
    return midstride.eval(folder, episodes=1, **QUIET, **options).returns


def test_it_keeps_what_the_code_uses_and_nothing_else(project):
    run = project / "runs/a"
    assert sorted(path.name for path in (run / "code").iterdir()) == ["eyes.py", "pay.py", "rates.json", "world.py"]
    assert str(project) not in (run / "experiment.toml").read_text()
    assert "pay" not in sys.modules


def test_the_folder_works_with_no_project(project, tmp_path):
    run = shutil.move(project / "runs/a", tmp_path / "elsewhere")
    shutil.rmtree(project)
    done = midstride_command("eval", run, "--episodes", 1)
    assert "Return 20 " in done.output and "eyes.py, pay.py, rates.json, world.py" in done.output
    assert json.loads((run / "summary.json").read_text())["weights_sha256"] in done.output
    assert midstride.replay(run).complete
    assert midstride.resume(run, episodes=1, **QUIET).returns == [20] * 4
    assert midstride.run(run / "experiment.toml", episodes=1, out=False, **QUIET).returns == [20]


def test_an_edit_reaches_a_new_run_and_not_an_old_one(project):
    before = midstride.load_policy(midstride.export(project / "runs/a"))([0.5])
    edit(project / "pay.py", "return json", "return 5 * json")
    edit(project / "eyes.py", "it * 3", "-it")
    assert returns(project / "runs/a") == [20]
    assert midstride.run(project / "experiment.toml", episodes=1, out=False, **QUIET).returns == [100]
    assert midstride.replay(project / "runs/a").complete
    path = midstride.export(project / "runs/a", out=project.parent / "policy.npz")
    shutil.rmtree(project)
    assert midstride.load_policy(path)([0.5]) == before


@pytest.mark.parametrize(
    ("name", "old", "new"), [("pay.py", "return json", "return 2 * json"), ("rates.json", "2", "4")]
)
def test_resume_refuses_changed_code_and_offers_both_ways_on(project, name, old, new):
    run = project / "runs/a"
    edit(project / name, old, new)
    with pytest.raises(BadInput, match=f"trained: {name}\\..*--code stored.*--code new"):
        midstride.resume(run, episodes=1, **QUIET)
    assert midstride.resume(run, episodes=1, code="stored", **QUIET).returns[-1] == 20
    assert midstride.resume(run, episodes=2, code="new", **QUIET).returns[-2:] == [40, 40]
    assert midstride.resume(run, episodes=1, **QUIET).returns[-1] == 40
    assert set(trained(run, pytest.fail).restore().rows["reward"].ravel()) == {4}
    assert returns(run) == [40]
    assert midstride.replay(run).complete


def test_comments_and_layout_are_no_change(project):
    edit(project / "world.py", "ends after ten", "then ends")
    edit(project / "eyes.py", "return it * 3", "# thrice\n    return (it*3)")
    edit(project / "rates.json", ": ", ":\r\n")
    edit(project / "secrets.py", "1", "2")
    assert midstride.resume(project / "runs/a", episodes=1, **QUIET).summary["episodes"] == 4


def test_naming_other_code_is_a_change_too(project):
    (project / "other.py").write_text("def see(it):\n    return -it\n")
    with pytest.raises(BadInput, match=r"perception\.function.*--code new"):
        midstride.resume(project / "runs/a", episodes=1, set={"perception.function": f"{project}/other.py:see"})


def test_a_copied_project_is_compared_with_its_own_files(project, tmp_path):
    copy = shutil.copytree(project, tmp_path / "copy")
    edit(project / "rates.json", "2", "7")
    assert midstride.resume(copy / "runs/a", episodes=1, **QUIET).returns[-1] == 20
    edit(copy / "eyes.py", "3", "4")
    with pytest.raises(BadInput, match=r"trained: eyes\.py\."):
        midstride.resume(copy / "runs/a", episodes=1, **QUIET)


def test_a_replaced_worker_runs_the_code_that_the_run_began_with(project):
    with set_up(draft(project / "experiment.toml")) as setup:
        (project / "world.py").write_text("raise SystemError")
        assert setup.device().period_s == 0.01


def test_a_module_in_a_package_and_data_in_the_working_folder_are_kept(tmp_path, monkeypatch):
    (package := tmp_path / "work/rig").mkdir(parents=True)
    (package / "__init__.py").touch()
    (package / "world.py").write_text(WORLD.replace("import pay", "from . import pay"))
    (package / "pay.py").write_text(READS_ON_IMPORT)
    (package / "plots.py").write_text("X = 1\n")
    (package.parent / "rate.txt").write_text("3")
    edit(package / "world.py", "import numpy", "from rig import pay\nimport numpy")
    monkeypatch.chdir(package.parent)
    tables = {"world": {"kind": "rig.world:Steady"}, "agent": {"hidden": 8}, "run": {"clock": "virtual"}}
    midstride.run(tables, episodes=1, out=tmp_path / "run", **QUIET)
    edit(package / "plots.py", "1", "2")
    assert midstride.resume(tmp_path / "run", episodes=1, **QUIET).returns == [30, 30]
    monkeypatch.chdir(tmp_path)
    shutil.rmtree(tmp_path / "work")
    assert returns("run") == [30]
    assert midstride.resume("run", episodes=1, **QUIET).returns == [30] * 3


@pytest.mark.parametrize(
    ("statement", "files", "edited"),
    [
        ("import pay", {"pay.py": READS_ON_IMPORT, "rate.txt": "3"}, "rate.txt"),
        ("pay = __import__('p' + 'ay')", {"pay.py": "amount = lambda: 3"}, "pay.py"),
        ("from wages import pay", {"wages/pay.py": "amount = lambda: 3"}, "wages/pay.py"),
    ],
    ids=["data read on import", "a module with a computed name", "a package with no __init__.py"],
)
def test_a_second_run_in_one_process_sees_an_edit_and_stores_the_file(tmp_path, monkeypatch, statement, files, edited):
    world = WORLD.replace("        import pay\n", "").replace("import numpy", f"{statement}\nimport numpy")
    for name, text in (files | {"world.py": world}).items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.chdir(tmp_path)
    tables = {"world": {"kind": "world.py:Steady"}, "agent": {"hidden": 8}, "run": {"clock": "virtual"}}
    assert midstride.run(tables, episodes=1, out=False, **QUIET).returns == [30]
    edit(tmp_path / edited, "3", "5")
    assert midstride.run(tables, episodes=1, out="second", **QUIET).returns == [50]
    assert (tmp_path / "second/code" / edited).read_text() == (tmp_path / edited).read_text()


def test_large_data_is_linked_and_checked(project, monkeypatch):
    monkeypatch.setattr(stored_code, "LARGEST_FILE_BYTES", 5)
    run = midstride.run(project / "experiment.toml", episodes=1, out=project / "runs/b", **QUIET).folder
    assert (run / "code/rates.json").is_symlink() and returns(run) == [20]
    edit(project / "rates.json", "2", "3")
    with pytest.raises(BadInput, match=r"rates\.json.*too large to copy"):
        returns(run)


def test_a_sweep_sees_an_edit_to_an_imported_module(project):
    options = {"seeds": 1, "episodes": 1, "jobs": 1, "out": project / "sweep", **QUIET}
    assert midstride.sweep(project / "experiment.toml", **options).trials["default"][0].returns == [20]
    edit(project / "pay.py", "def amount():", "def amount():  # per step")
    assert midstride.sweep(project / "experiment.toml", **options).kept == 1
    edit(project / "pay.py", "return json", "return 2 * json")
    assert midstride.sweep(project / "experiment.toml", **options).trials["default"][0].returns == [40]


def test_a_project_is_not_taken_for_a_run(project):
    with pytest.raises(BadInput, match="holds an experiment, and no run"):
        midstride.resume(project, episodes=1)
    assert (project / "experiment.toml").read_text() == EXPERIMENT


LIMITED = EXPERIMENT + "[world.limits]\naction = 0.8\n"


def applied_after(run, world_seconds):
    steps = midstride.read(run).steps
    return np.abs(steps["applied"][steps["world_seconds"] > world_seconds])


def test_resume_obeys_the_tighter_limit_and_says_so(project):
    (project / "experiment.toml").write_text(LIMITED)
    run = midstride.run(project / "experiment.toml", duration="1s", out=project / "runs/b", **QUIET).folder
    assert applied_after(run, 0).max() > 0.5
    edit(project / "experiment.toml", "0.8", "0.1")
    assert midstride.eval(run, steps=5, **QUIET).experiment.world.limits["action"] == (-0.1, 0.1)
    notices = midstride.resume(run, duration="1s", **QUIET).summary["notices"]
    assert applied_after(run, 1.1).max() == pytest.approx(0.1) and "0.1" in notices[0]
    edit(project / "experiment.toml", "0.1", "0.9")
    midstride.resume(run, duration="1s", **QUIET)
    assert applied_after(run, 2.1).max() == pytest.approx(0.1)


@pytest.fixture
def renamed(project, tmp_path):
    """A run outside its project, and the project under a new name with a tighter limit."""
    (project / "experiment.toml").write_text(LIMITED)
    run = midstride.run(project / "experiment.toml", steps=20, out=tmp_path / "runs/b", **QUIET).folder
    root = project.rename(tmp_path / "renamed")
    edit(root / "experiment.toml", "0.8", "0.1")
    return run, root


def limit_in_evaluation(run):
    return midstride.eval(run, steps=5, **QUIET).experiment.world.limits["action"][1]


def test_a_renamed_project_is_found_in_the_current_folder_if_it_is_whole(renamed, monkeypatch):
    run, root = renamed
    assert limit_in_evaluation(run) == 0.8
    monkeypatch.chdir(root)
    assert limit_in_evaluation(run) == 0.1
    (root / "pay.py").unlink()
    assert limit_in_evaluation(run) == 0.8


def test_resume_notes_where_it_found_the_project(renamed, tmp_path, monkeypatch):
    run, root = renamed
    monkeypatch.chdir(root)
    midstride.resume(run, steps=5, **QUIET)
    index = json.loads((run / "code.json").read_text())
    assert (index["project"], index["last_seen"]) == ("../../renamed", str(root))
    monkeypatch.chdir(tmp_path)
    edit(root / "experiment.toml", "0.1", "0.05")
    assert limit_in_evaluation(run) == 0.05


@pytest.mark.parametrize(("command", "options"), [(midstride.eval, {}), (midstride.resume, {"code": "stored"})])
def test_the_code_and_the_limits_are_named_once_and_before_arming(project, capsys, monkeypatch, command, options):
    (project / "experiment.toml").write_text(LIMITED)
    run = midstride.run(project / "experiment.toml", steps=20, out=project / "runs/b", **QUIET).folder
    edit(project / "experiment.toml", "0.8", "0.1")
    monkeypatch.setattr(f"{command.__module__}.check_armed", lambda *_: print("Clear to move?"))
    command(run, steps=5, **options)
    before, _, after = capsys.readouterr().out.partition("Clear to move?")
    for words in ("Running the code stored in", "the tighter, 0.1, is obeyed"):
        assert words in before and words not in after


def test_eval_with_json_names_the_code_on_standard_error(project):
    done = midstride_command("eval", project / "runs/a", "--steps", 1, "--json")
    assert json.loads(done.stdout)["steps"] == 1 and done.stderr.count("Running the code stored in") == 1


@pytest.mark.parametrize("limit", [0.1, 0.9])
def test_a_policy_keeps_its_meaning_under_another_limit(project, limit):
    (project / "experiment.toml").write_text(LIMITED.replace("0.8", "0.3"))
    run = midstride.run(project / "experiment.toml", steps=50, out=project / "runs/b", **QUIET).folder

    def actions(folder):
        policy = midstride.load_policy(midstride.export(folder))
        return np.ravel([policy([reading]) for reading in (-9, 0, 0.5, 9)])

    before = actions(run)
    assert np.abs(before).max() > 0.01
    changes = {"world.limits.action": limit, "agent.updates_per_step": 0, "agent.step_size": 0}
    other = midstride.run(project / "experiment.toml", steps=1, init_from=run, set=changes, out=run / "../c", **QUIET)
    midstride.resume(run, steps=1, set=changes, **QUIET)
    for folder in (run, other.folder):
        np.testing.assert_allclose(actions(folder), np.clip(before, -limit, limit), atol=0.01)
        assert applied_after(folder, 0).max() <= 0.3 + 1e-6
