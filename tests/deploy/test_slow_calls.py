"""Real runs in which a reset, a first step, a first update or `close` outlasts a worker's patience."""

import signal
import subprocess

import pytest

import midstride
from midstride.runtime.storage.run_folder import read_summary

from support.processes import MIDSTRIDE, WITH_TOYS, wait_for


def tables(compile_s=0.0, **options):
    return {
        "world": {"kind": "support.slow:Arm", "options": options},
        "agent": {"kind": "support.slow:compiling", "options": {"compile_s": compile_s}},
    }


def test_slow_calls_need_no_setting_and_all_that_they_write_is_shown(capfd):
    slow = tables(compile_s=4, reset_s=3.5, first_step_s=2, park_s=4)
    result = midstride.run(slow, steps=100, out=False, quiet=True)
    counts = result.summary["counts"]
    assert not [name for name in counts if name.startswith("restarts") or name == "halts"]
    assert result.weights["seen"][0] > 0
    assert capfd.readouterr().out.splitlines() == ["terminal: False", "from a child", "parked"]


@pytest.mark.slow
def test_ctrl_c_ends_a_long_reset_and_the_device_still_parks(tmp_path):
    options = f"world.options={{reset_s = 100, mark = '{tmp_path / 'mark'}'}}"
    (tmp_path / "arm.toml").write_text('[world]\nkind = "support.slow:Arm"\n[agent]\nkind = "support.toys:echo"\n')
    command = [*MIDSTRIDE, "run", "arm.toml", "--out", "out", "--set", options]
    with subprocess.Popen(command, cwd=tmp_path, env=WITH_TOYS, stdout=subprocess.PIPE, text=True) as run:
        try:
            wait_for((tmp_path / "mark").exists)
            run.send_signal(signal.SIGINT)
            printed = run.communicate(timeout=30)[0]
        finally:
            run.kill()
    assert (run.returncode, printed.count("parked")) == (0, 1)
    assert read_summary(tmp_path / "out")["status"] == "stopped"


@pytest.mark.slow
def test_patience_bounds_a_first_update_and_a_run_that_never_made_one_fails():
    with pytest.raises(midstride.RunFailed, match="never finished its first"):
        midstride.run(tables(compile_s=1000), set={"run.patience": "3s"}, steps=200, out=False, quiet=True)


@pytest.mark.slow
def test_a_hang_in_an_ordinary_step_is_found_as_quickly_as_ever():
    result = midstride.run(tables(hangs_at=60), steps=100, out=False, quiet=True)
    assert "The world made no progress for 1s. Replacing it." in result.summary["notices"]
