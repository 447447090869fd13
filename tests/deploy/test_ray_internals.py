"""What happens when a release of Ray has moved a private name. No test here starts Ray."""

import os
import re
import select
import subprocess
import sys
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace

import pytest

from midstride import RunFailed
from midstride.deploy import embedded, ray_internals
from midstride.deploy.processes import pidfd_open
from midstride.deploy.ray_environment import SETTINGS

CONSTANTS = "ray._private.ray_constants"
GUARDS = [
    ("ray._private.services", "node_ip_address_from_perspective"),
    ("ray.scripts.scripts", "get_ray_client_dependency_error"),
    (CONSTANTS, "ENABLE_RAY_CLUSTER"),
]


@pytest.fixture(autouse=True)
def ray_inits(monkeypatch):
    """For each call of `ray.init`, whether Ray would have looked for this host's outward address."""
    for name, value in SETTINGS.items():  # Ray reads some on import, and later tests start it in this process
        monkeypatch.setenv(name, value)
    for module, name in GUARDS:  # so that the test's patches are undone
        monkeypatch.setattr(import_module(module), name, getattr(import_module(module), name))
    inits = []
    monkeypatch.setattr("ray.init", lambda **_: inits.append(import_module(CONSTANTS).ENABLE_RAY_CLUSTER))
    return inits


@pytest.mark.parametrize("name", ["start_monitor", "start_api_server", "start_log_monitor", "start_ray_processes"])
def test_a_patch_that_saves_time_is_skipped_and_the_others_stay(monkeypatch, name):
    node_class = import_module("ray._private.node").Node
    monkeypatch.delattr(node_class, name)
    before = dict(vars(node_class))
    with ray_internals.lean_node():
        assert not hasattr(node_class, name)
        assert sum(value is not before[key] for key, value in vars(node_class).items()) == 3
    assert dict(vars(node_class)) == before


def test_a_node_without_the_methods_that_save_time_still_starts(monkeypatch):
    node_class = import_module("ray._private.node").Node
    started = []
    monkeypatch.setattr(node_class, "start_ray_processes", started.append)
    with ray_internals.lean_node():
        node_class.start_ray_processes(SimpleNamespace())
    assert started == [SimpleNamespace()]


def test_ray_starts_without_its_node_class_and_its_log_switch(monkeypatch, ray_inits):
    monkeypatch.delattr("ray._private.node.Node")
    monkeypatch.delattr("ray._private.worker._worker_logs_enabled")
    with ray_internals.lean_node():
        embedded.start_ray()
    assert ray_inits == [False]
    assert not hasattr(import_module("ray._private.worker"), "_worker_logs_enabled")


def test_ray_stays_on_loopback_though_the_user_imported_it_first(monkeypatch, ray_inits):
    monkeypatch.setattr(f"{CONSTANTS}.ENABLE_RAY_CLUSTER", True)
    embedded.start_ray()
    assert ray_inits == [False]
    assert import_module(CONSTANTS).ENABLE_RAY_CLUSTER


def test_a_start_that_times_out_is_a_failed_run(monkeypatch, ray_inits):
    def init(**_):
        raise Exception("The current node timed out during startup. This could happen because ...")

    monkeypatch.setattr("ray.init", init)
    with pytest.raises(RunFailed, match="Close busy programs"):
        embedded.start_ray()


def test_ray_is_not_started_without_the_switch_that_keeps_it_on_loopback(monkeypatch, ray_inits):
    monkeypatch.delattr(f"{CONSTANTS}.ENABLE_RAY_CLUSTER")
    with pytest.raises(RunFailed, match=r"has no ray\._private\.ray_constants\.ENABLE_RAY_CLUSTER"):
        embedded.start_ray()
    assert not ray_inits


@pytest.mark.parametrize(("module", "name"), GUARDS)
def test_a_host_is_not_started_without_any_one_of_its_guards(monkeypatch, module, name):
    starts = []
    monkeypatch.setattr("ray.scripts.scripts.start", starts.append)
    monkeypatch.setattr("builtins.input", lambda: "127.0.0.1")
    ray_internals.run_ray_start(["--head"])
    monkeypatch.delattr(import_module(module), name)
    with pytest.raises(RunFailed, match=f"has no {module}.{name}"):
        ray_internals.run_ray_start(["--head"])
    assert starts == [["--node-ip-address", "127.0.0.1", "--head"]]


def test_the_end_of_a_process_is_seen_without_os_pidfd_open(monkeypatch):
    monkeypatch.delattr(os, "pidfd_open", raising=False)
    with subprocess.Popen([sys.executable, "-c", "import sys; sys.stdin.read()"], stdin=subprocess.PIPE) as child:
        descriptor = pidfd_open(child.pid)
        assert not select.select([descriptor], [], [], 0)[0]
    assert select.select([descriptor], [], [], 0)[0]
    os.close(descriptor)
    with pytest.raises(ProcessLookupError):
        pidfd_open(child.pid)


def test_no_other_module_names_anything_private_of_ray():
    private = re.compile(r"\bray\._|\bray\.scripts\b|\b_temp_dir\b")
    deploy = Path(ray_internals.__file__).parent
    assert [path.name for path in deploy.rglob("*.py") if private.search(path.read_text())] == ["ray_internals.py"]
