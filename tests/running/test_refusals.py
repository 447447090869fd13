"""What would overwrite, mislead or never end is refused, and quickly."""

import pytest

import midstride
from midstride import BadInput
from midstride.config.load import draft
from midstride.terminal.arguments import parse_assignments

from support import toys
from support.recorded import midstride_command

TIRING = '''
import midstride
from support import toys

class Tiring(toys.Counter):
    """Its episodes end only under exploration, which gives actions of the state's own sign."""

    def write(self, now, action):
        self.over = action[0] > 0

    def reset(self, now, rng):
        self.over = False

    def read(self, now):
        return midstride.Sample([1.0], 1.0, terminated=self.over)
'''
GRID = {"world": {"kind": "grid", "map": ["XS..G"]}, "agent": {"kind": "sarsa"}, "run": {"episodes": 10}}


@pytest.mark.parametrize("depth", [3000, 200_000])
@pytest.mark.parametrize("form", ["{} = 1", "[{}]", "x = {{ y = 1, {} = 1 }}"])
def test_deep_keys(tmp_path, depth, form):
    (tmp_path / "deep.toml").write_text("[world]\n" + form.format(".".join("a" * depth)))
    with pytest.raises(BadInput, match="at most 32 deep"):
        draft(tmp_path / "deep.toml")


def test_deep_values_from_anywhere():
    endless = {}
    endless["again"] = endless
    for give in (
        lambda: draft({"world": endless}),
        lambda: draft(GRID, {"world" + ".a" * 3000: 1}),
        lambda: draft(GRID, parse_assignments(["world.a=" + "[" * 3000 + "]" * 3000])),
    ):
        with pytest.raises(BadInput, match="at most 32 deep"):
            give()


@pytest.mark.parametrize("name", ["x.h5", "x.pt", "summary.json"])
def test_an_export_under_another_formats_name(tmp_path, name):
    toys.play(steps=20, out=tmp_path)
    before = (tmp_path / "summary.json").read_bytes()
    with pytest.raises(BadInput, match=r"Name it \w+\.npz"):
        midstride.export(tmp_path, out=tmp_path / name)
    assert not list(tmp_path.glob("x.*")) and (tmp_path / "summary.json").read_bytes() == before


def test_evaluating_episodes_of_a_world_that_has_none(tmp_path):
    midstride.run("own-device", clock="virtual", steps=20, set={"agent.hidden": 8}, out=tmp_path, quiet=True)
    with pytest.raises(BadInput, match=r"No episode ended in the 20 steps.*--for or --steps"):
        midstride.eval(tmp_path, episodes=2)
    assert midstride.eval(tmp_path, episodes=2, steps=5, quiet=True).summary["steps"] == 5


def test_a_greedy_policy_that_never_ends_an_episode_is_cut(tmp_path):
    (tmp_path / "tiring.py").write_text(TIRING)
    toys.play({"world.kind": f"{tmp_path}/tiring.py:Tiring"}, episodes=3, out=tmp_path)
    result = midstride.eval(tmp_path, episodes=1, quiet=True)
    assert result.episodes[0].steps == 10_000 and "cut at 10,000 steps" in result.summary["notices"][-1]


@pytest.mark.parametrize("stopped", [False, True])
def test_a_sweep_leaves_a_resumed_run_alone_and_out_of_its_table(tmp_path, stopped):
    options = {"seeds": 1, "jobs": 1, "quiet": True, "out": tmp_path}
    [first] = midstride.sweep(GRID, **options).trials["default"]
    length = {"duration": "100d", "watch": lambda session: session.stop()} if stopped else {"episodes": 5}
    resumed = midstride.resume(first.folder, quiet=True, **length)
    [again] = midstride.sweep(GRID, **options).trials["default"]
    assert again.returns == first.returns and again.folder.name == "seed-0.2"
    assert (first.folder / "episodes.csv").read_text().count("\n") == len(resumed.episodes) + 1 > 11
    assert midstride.sweep(GRID, **options).kept == 1


@pytest.mark.parametrize("choice", ["first", "90", "-1s", "inf"])
def test_a_checkpoint_that_is_no_choice(tmp_path, choice):
    toys.play(steps=20, out=tmp_path)
    assert "names no checkpoint" in str(midstride_command("eval", tmp_path, "--checkpoint", choice).exception)
