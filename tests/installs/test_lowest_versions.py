"""The lower bounds in pyproject.toml are true: each dependency is installed at its lowest, on the oldest Python."""

import pytest

from support.installing import ROOT, call, install, run_emulated_robot, uv_python

pytestmark = pytest.mark.slow
SAMPLE = (
    "commands/test_onnx_export.py",
    "commands/test_video.py::test_a_video_has_a_frame_for_each_reading",
    "config/test_input.py",
    "deploy/test_ray_internals.py",
    "devices/robots/test_serial_parsers.py",
    "reports/test_report.py",
    "runtime/recording/test_foxglove.py",
    "runtime/transport/test_codec.py",
    "terminal",
)


@pytest.fixture(scope="module")
def python(tmp_path_factory):
    python = uv_python("3.11", tmp_path_factory.mktemp("lowest") / "env")
    # From the project's folder: a wheel's dependencies would not count as direct.
    install(python, "--resolution", "lowest-direct", f"{ROOT}[onnx,servos,tensorboard,video]")
    numpy_version = call(python, "-c", "import numpy; print(numpy.__version__)").strip()
    assert f'"numpy>={numpy_version.removesuffix(".0")}"' in (ROOT / "pyproject.toml").read_text()
    return python


def test_the_main_job(python, tmp_path):
    for command in (
        "--help",
        "run --help",
        "run Pendulum-v1 --for 2s --set run.tensorboard=true --out run",
        "eval run --clock virtual --episodes 1",
        "export run",
        "export run --out policy.onnx",
    ):
        call(python.with_name("midstride"), *command.split(), cwd=tmp_path)


def test_a_robot_on_its_emulator(python, tmp_path):
    run_emulated_robot(python, "dynamixel", tmp_path)


def test_a_sample_of_the_tests(python):
    install(python, "pytest", "pytest-timeout", "hypothesis", "onnxruntime", "playwright", "scipy", "tensorboard")
    paths = [ROOT / "tests" / name for name in SAMPLE]
    call(python.with_name("pytest"), "-q", "-m", "not slow", "-p", "no:cacheprovider", *paths, cwd=ROOT)
