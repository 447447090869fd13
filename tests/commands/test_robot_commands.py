"""`init`, `doctor` and `run`, as a robot's owner uses them."""

import json

import pytest

import midstride
from midstride import BadInput
from midstride.commands.doctor import robot as robot_checks
from midstride.commands.init import KINDS as TEMPLATES

from support.emulated import KINDS
from support.processes import run_midstride


def noted(record):
    return [json.loads(line) for line in record.read_text().split("\n")[:-1]]


@pytest.fixture(autouse=True)
def short_trials(monkeypatch):
    monkeypatch.setattr(robot_checks, "_TRIAL_S", 0.1)
    monkeypatch.setattr(robot_checks, "_TRIAL_TICKS", 5)


@pytest.mark.parametrize("kind", [kind for kind in TEMPLATES if kind != "so101"])
def test_a_template_has_at_most_30_lines_and_overwrites_nothing(kind, tmp_path):
    paths = midstride.init(kind, tmp_path)
    lines = [line.strip() for path in paths if path.suffix in (".toml", ".py") for line in path.read_text().split("\n")]
    assert len([line for line in lines if line and not line.startswith(("#", '"""'))]) <= 30
    paths[0].write_text("mine")
    with pytest.raises(BadInput, match="would overwrite"):
        midstride.init(kind, tmp_path)
    assert paths[0].read_text() == "mine"


def test_the_device_template_conforms_and_learns(tmp_path):
    experiment = midstride.init("device", tmp_path)[0]
    checks = {check.name: check for check in midstride.doctor(experiment).checks}
    assert checks["same seed, same samples"].found == "yes"
    result = midstride.run(experiment, clock="virtual", episodes=15, out=False, quiet=True)
    assert sum(result.returns[-5:]) / 5 > -0.5  # standing still gives -1


@pytest.mark.parametrize("kind", KINDS)
def test_doctor_reports_and_moves_nothing(kind, tmp_path):
    experiment, record = midstride.init(kind, tmp_path, emulator=True)[0], tmp_path / "record"
    found = midstride.doctor(experiment, set={"world.emulator.record": record, "world.reply_timeout": "50ms"}).as_json()
    wire_us = {"arduino": 3000, "feetech": 1600, "dynamixel": 24000}[kind]
    assert found["round_trip_us"]["p50"] > wire_us and found["highest_rate_hz"] < 1e6 / wire_us
    assert ("NO WATCHDOG" in found["stop_guarantees"]["host killed, or cable pulled"]) == (kind == "feetech")
    assert [check["name"] for check in found["checks"] if check["warning"]] == (
        ["host killed, or cable pulled"] if kind == "feetech" else []
    )
    assert {"port", "USB latency timer", "timer jitter"} <= {check["name"] for check in found["checks"]}
    assert {entry[1] for entry in noted(record)} <= {"reboot"}


def test_doctor_gives_each_problem_its_fix(tmp_path, monkeypatch):
    experiment = midstride.init("dynamixel", tmp_path, emulator=True)[0]
    (timer := tmp_path / "latency_timer").write_text("16\n")
    monkeypatch.setattr(robot_checks, "latency_timer", lambda path: timer)
    changes = {"world.period": "10ms", "world.joints.pan.range": [1, 2], "world.reply_timeout": "50ms"}
    found = midstride.doctor(experiment, set=changes)
    fixes = {check.name: check.fix for check in found.checks}
    assert not found.ok
    assert f"echo 1 | sudo tee {timer}" in fixes["USB latency timer"]
    assert "higher baud rate" in fixes["highest rate"]
    assert "pan.position must be from 0.891 to 2.11" in fixes["pan"] and not fixes["tilt"]


def test_doctor_warns_that_nothing_finds_a_jammed_wheel(tmp_path):
    experiment = midstride.init("dynamixel", tmp_path, emulator=True)[0]
    experiment.write_text(experiment.read_text().replace(", range = [-0.5, 0.5]", ""))
    found = midstride.doctor(experiment, set={"world.mode": "velocity", "world.reply_timeout": "50ms"})
    assert [check.name for check in found.checks if check.warning] == ["jams"]


def test_the_command_line_prints_only_json_and_fails_on_a_missing_port(tmp_path):
    assert "--arm" in run_midstride("init", "feetech", tmp_path, "--emulator").stdout
    done = run_midstride("doctor", tmp_path / "robot.toml", "--json", "--set", "world.emulator.ids=[1]")
    assert done.returncode == 1
    assert "The bus has ids 1." in json.loads(done.stdout)["checks"][0]["fix"]
    assert run_midstride("init", "servo", tmp_path).returncode == 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "add --arm"),
        ({"arm": True, "period": "2ms"}, "bytes take 2.9 ms, longer than the period"),
        ({"arm": True, "set": {"run.placement": "inline"}}, "no watchdog"),
    ],
)
def test_hardware_is_refused_before_it_moves(options, message, tmp_path):
    experiment, record = midstride.init("feetech", tmp_path, emulator=True)[0], tmp_path / "record"
    changes = options.get("set", {}) | {"world.emulator.record": record, "world.reply_timeout": "50ms"}
    with pytest.raises(BadInput, match=message):
        midstride.run(experiment, steps=10, out=False, quiet=True, **options | {"set": changes})
    assert noted(record) == []


def test_a_real_port_is_refused_on_the_virtual_clock_before_it_is_looked_for(tmp_path):
    experiment = midstride.init("feetech", tmp_path)[0]
    with pytest.raises(BadInput, match="virtual clock"):
        midstride.run(experiment, steps=10, clock="virtual", arm=True, out=False, quiet=True)
    with pytest.raises(BadInput, match="nor in a sweep"):
        midstride.sweep(experiment, steps=10, out=tmp_path / "sweep")


def test_a_sweep_on_the_wall_clock_refuses_hardware(tmp_path):
    experiment, record = midstride.init("feetech", tmp_path, emulator=True)[0], tmp_path / "record"
    changes = {"world.emulator.record": record, "world.reply_timeout": "50ms"}
    with pytest.raises(BadInput, match="never moves hardware"):
        midstride.sweep(experiment, steps=10, clock="wall", set=changes, out=tmp_path / "sweep")
    assert noted(record) == []


def test_your_own_hardware_is_refused_without_limits(tmp_path):
    experiment, code = midstride.init("device", tmp_path)
    code.write_text(code.read_text().replace("0.02, False", "0.02, True"))
    with pytest.raises(BadInput, match="only with limits set"):
        midstride.run(experiment, steps=10, out=False, quiet=True, arm=True)


@pytest.mark.parametrize("kind", [pytest.param(kind, marks=[pytest.mark.slow] * (kind != "feetech")) for kind in KINDS])
def test_a_run_waits_after_a_replug_and_goes_on_once_rearmed(kind, tmp_path):
    experiment, record = midstride.init(kind, tmp_path, emulator=True)[0], tmp_path / "record"
    emulator = {"record": record, "faults": [{"kind": "unplug", "at": "1s", "lasts": "200ms"}]}
    halted = {}

    def owner(drive):
        summary = drive.summary()
        if summary["needs_arming"]:
            halted.setdefault("summary", summary)
            if summary["world_seconds"] > halted["summary"]["world_seconds"] + 2:
                halted.setdefault("record", noted(record))
                drive.arm()
        elif halted and summary["steps"] > halted["summary"]["steps"] + 20:
            drive.stop()

    changes = {"world.emulator": emulator, "world.reply_timeout": "50ms"}
    result = midstride.run(experiment, duration=60, out=False, quiet=True, arm=True, set=changes, watch=owner)
    assert "unplugged" in halted["summary"]["halted"]
    replugged = next(entry[0] for entry in halted["record"] if entry[1] == "fault over")
    assert not [entry for entry in halted["record"] if entry[0] > replugged and entry[1] in ("command", "torque")]
    assert result.summary["steps"] > halted["summary"]["steps"] + 20
    assert sum(entry[0] > replugged and entry[1] == "command" for entry in noted(record)) > 20
