"""The chart under real Helm. test_platform_microk8s.py installs it on nodes that run pods."""

import json
import subprocess
from pathlib import Path
from typing import get_args

import pytest
import yaml

from gpuyard.install import manifests
from gpuyard.install.options import InstallOptions, Platform
from gpuyard.sandbox import programs

CHART = Path(__file__).parents[2] / "charts/gpuyard"
EVERY_OPTION = {
    "image_pull_secrets": ("one", "two", "one"),
    "injection": "cdi",
    "driver_root": "/opt/$(NODE_NAME): {{ x }}",
    "controller_replicas": 3,
    "tolerate": ("example.com/gpu", "1"),
    "runtime_class": False,
    "service_monitor": True,
}


def template(options, *arguments):
    values = {name[0] + name.title().replace("_", "")[1:]: value for name, value in options.items()}
    command = [programs.tool("helm"), "template", CHART, "--values=-", *arguments]
    return subprocess.run(command, input=json.dumps(values), capture_output=True, text=True)


def assert_same(result, options):
    def by_name(objects):
        return {(each["kind"], each["metadata"]["name"]): each for each in objects}

    assert result.returncode == 0, result.stderr
    rendered = yaml.load_all(result.stdout, yaml.CSafeLoader)
    assert by_name(rendered) == by_name(manifests.objects(InstallOptions(**options)))


@pytest.mark.parametrize("chosen", [{}, EVERY_OPTION], ids=["defaults", "every-option"])
@pytest.mark.parametrize("platform", get_args(Platform))
def test_renders_what_the_command_installs(platform, chosen):
    options = {"image": "a/b:1", "platform": platform, **chosen}
    assert_same(template(options), options)


def test_no_option_is_left_out_of_that_comparison():
    assert {"image", "platform", *EVERY_OPTION} == InstallOptions.__dataclass_fields__.keys()


def test_detects_openshift():
    result = template({"image": "a"}, "--api-versions=security.openshift.io/v1")
    assert_same(result, {"image": "a", "platform": "openshift"})


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({}, "Set image"),
        ({"image": "a", "imag": "b"}, "imag"),
        ({"image": "a", "driver_root": "relative"}, "driverRoot"),
    ],
)
def test_refuses_bad_values(options, said):
    result = template(options)
    assert result.returncode == 1
    assert said in result.stderr
