"""Output never ends, fails or blocks a run."""

import json
import os
import pty
import subprocess
import sys
import time

import pytest

CHATTY = """
import numpy as np
def see(cell):
    print("µ" * 2000)
    return np.float32([cell])
"""
RUN = ["run", "cliff-walking", "--steps", "300", "--out", "run", "--set", "perception.function=chatty.py:see"]


def start(tmp_path, arguments, **options):
    (tmp_path / "chatty.py").write_text(CHATTY, encoding="utf-8")
    return subprocess.Popen([sys.executable, "-m", "midstride", *arguments], cwd=tmp_path, **options)


def summary(tmp_path):
    return json.loads((tmp_path / "run/summary.json").read_text())


@pytest.mark.parametrize("reader", ["closed", "stalled"])
def test_a_run_finishes_whatever_its_reader_does(tmp_path, reader):
    with start(tmp_path, RUN, stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as process:
        if reader == "closed":
            process.stdout.close()
        assert process.wait(120) == 0
    assert (summary(tmp_path)["status"], summary(tmp_path)["steps"]) == ("finished", 300)


def test_an_output_that_is_not_utf_8_gets_all_of_it_in_ascii(tmp_path):
    with start(tmp_path, RUN, stdout=subprocess.PIPE, env=os.environ | {"PYTHONIOENCODING": "ascii"}) as process:
        printed = process.stdout.read().decode("ascii")
    assert process.returncode == 0 and printed.count("u" * 2000) > 300 and "Finished." in printed


def test_a_closed_terminal_stops_a_run_as_ctrl_c_does(tmp_path):
    ours, theirs = pty.openpty()
    endless = ["run", "cliff-walking", "--for", "100d", "--out", "run"]
    with start(tmp_path, endless, preexec_fn=lambda: os.login_tty(theirs)) as process:
        os.close(theirs)
        seen, deadline = b"", time.monotonic() + 120
        while b"running" not in seen and time.monotonic() < deadline:
            seen += os.read(ours, 65536)
        os.close(ours)
        assert process.wait(60) == 0
    assert summary(tmp_path)["status"] == "stopped" and (tmp_path / "run/report.html").exists()
