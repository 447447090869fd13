"""The cluster files against their schemas. Nothing here starts Kubernetes, Docker or the launcher."""

import os
import re
import shlex
from functools import cache
from pathlib import Path

import jsonschema
import pytest
import yaml
from typer.main import get_command

from midstride.cli import app
from midstride.deploy.ray_environment import SETTINGS, host_environment

ROOT = Path(__file__).parents[3]
DEPLOY, DEFINITIONS = ROOT / "deploy", os.environ.get("KUBERAY_CRDS")
FOR_DRIVERS = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "RAY_ENABLE_UV_RUN_RUNTIME_ENV", "RAY_ENABLE_AUTO_CONNECT"}


def manifest(kind):
    return next(yaml.safe_load_all((DEPLOY / "kuberay" / f"{kind}.yaml").read_text()))


def strict(schema):
    """Kubernetes refuses unknown fields, which JSON Schema allows unless told."""
    if not isinstance(schema, dict):
        return schema
    closed = {"additionalProperties": False} if schema.get("type") == "object" and "properties" in schema else {}
    return closed | {key: strict(value) for key, value in schema.items()}


@cache
def validator(kind):
    definition = yaml.load(
        Path(DEFINITIONS, f"{kind}s.yaml").read_text(), getattr(yaml, "CSafeLoader", yaml.SafeLoader)
    )
    (version,) = [version for version in definition["spec"]["versions"] if version["name"] == "v1"]
    return jsonschema.Draft4Validator(strict(version["schema"]["openAPIV3Schema"]))


@pytest.mark.skipif(not DEFINITIONS, reason="needs KUBERAY_CRDS, a folder with KubeRay's resource definitions")
@pytest.mark.parametrize("kind", ["raycluster", "rayjob"])
def test_manifests_fit_kuberays_definitions(kind):
    document = manifest(kind)
    assert (document["apiVersion"], document["kind"].lower()) == ("ray.io/v1", kind)
    validator(kind).validate(document)
    document["spec"]["misspelt"] = 1
    assert not validator(kind).is_valid(document)


def test_the_jobs_command_is_one_that_the_command_line_takes():
    _, command, *arguments = shlex.split(manifest("rayjob")["spec"]["entrypoint"])
    assert get_command(app).commands[command].make_context(command, arguments).params["address"] == "auto"


def test_the_launcher_file_fits_rays_schema(monkeypatch):
    for name, value in SETTINGS.items():  # Ray reads some on import, and later tests start it in this process
        monkeypatch.setenv(name, value)
    from ray.autoscaler._private.util import prepare_config, validate_config

    config = prepare_config(yaml.safe_load((DEPLOY / "launcher.yaml").read_text()))
    validate_config(config)
    with pytest.raises(jsonschema.ValidationError):
        validate_config(config | {"misspelt": 1})


@pytest.mark.parametrize("name", ["Dockerfile", "launcher.yaml"])
def test_the_files_give_ray_the_settings_that_head_and_join_do(name, tmp_path):
    given = dict(re.findall(r"(\w+)=([^\s']+)", (DEPLOY / name).read_text()))
    threads = {key: "1" for key in host_environment(tmp_path) if key.endswith("_THREADS")}
    assert given.items() >= ({key: SETTINGS[key] for key in SETTINGS.keys() - FOR_DRIVERS} | threads).items()
