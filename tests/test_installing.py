"""What the extras bring on each platform, and the advice for a framework that is missing."""

import configparser
import itertools
import re
import sys
from pathlib import Path

import pytest
from packaging.requirements import Requirement

import unifiedopt as uo
from unifiedopt.adapters import registry
from unifiedopt.adapters.builds import BUILDS
from unifiedopt.cli import main

ROOT = Path(__file__).parent.parent
SETUP = configparser.ConfigParser()
SETUP.read(ROOT / "setup.cfg")
EXTRAS = SETUP["options.extras_require"]
FRAMEWORKS = {
    ("linux", "x86_64"): {"torch", "jax", "optax"},
    ("linux", "aarch64"): {"torch", "jax", "optax"},
    ("darwin", "arm64"): {"torch", "jax", "optax", "mlx"},
    ("darwin", "x86_64"): set(),
    ("win32", "AMD64"): {"torch", "jax", "optax"},
    ("win32", "ARM64"): set(),
}
"""Those that have wheels there, under one name for the CPU and the GPU."""


def brought(extra, system, machine, python):
    where = {"sys_platform": system, "platform_machine": machine, "python_version": python}
    lines = [*SETUP["options"]["install_requires"].splitlines(), *EXTRAS[extra].splitlines()]
    return [one for one in map(Requirement, filter(None, lines)) if not one.marker or one.marker.evaluate(where)]


@pytest.mark.parametrize(("system", "machine"), FRAMEWORKS)
def test_no_extra_brings_a_build_that_overwrites_another_or_has_no_wheel(system, machine):
    for extra, python in itertools.product(EXTRAS, ["3.11", "3.14"]):
        requirements = brought(extra, system, machine, python)
        assert not any(one.extras for one in requirements)  # which is how JAX and MLX choose a device
        found = {one.name for one in requirements if re.match("torch|jax|optax|mlx|tensorflow|tf|paddle", one.name)}
        assert found == FRAMEWORKS[system, machine] if extra == "all" else found <= FRAMEWORKS[system, machine]


def test_the_oldest_versions_are_the_tested_and_documented_ones():
    tox, page = (ROOT / "tox.ini").read_text("utf-8"), (ROOT / "docs" / "install.md").read_text("utf-8")
    for name, builds in BUILDS.items():
        assert re.search(rf"{name}\S*[>=]={builds.oldest}", tox)
        assert re.search(rf"{name}\S*>={builds.oldest}", page)


@pytest.fixture
def installed(tmp_path, monkeypatch):
    """Makes these the only distributions, and the frameworks fail to import."""

    def install(**versions):
        for name, version in (versions | {"unifiedopt": uo.__version__}).items():
            (folder := tmp_path / f"{name}-{version}.dist-info").mkdir()
            (folder / "METADATA").write_text(f"Name: {name}\nVersion: {version}\n")
        registry.entry_points(), main(["backends"])  # these find and import what they need first
        monkeypatch.setattr(sys, "path", [str(tmp_path)])

    return install


@pytest.mark.parametrize(
    ("name", "command"),
    [
        ("tensorflow", 'pip install "tensorflow>=2.16.1" ".[tensorflow]"'),
        ("paddle", 'pip install "paddlepaddle>=3.3"'),
        ("mlx", 'pip install "mlx[cpu]>=0.32.5"'),
        ("torch", 'pip install ".[torch]"'),
    ],
)
def test_the_advice_installs_the_framework(installed, name, command):
    installed()
    assert command in registry.install_hint(name)


def test_a_gpu_build_that_fails_to_import_gets_no_cpu_build_on_top(installed, monkeypatch):
    installed(paddlepaddle_gpu="3.3.0")
    monkeypatch.setattr(registry, "_loaded", {})
    monkeypatch.setitem(sys.modules, "unifiedopt_backends.paddle.adapter", None)
    with pytest.raises(uo.MissingDependencyError, match="reinstall paddlepaddle-gpu") as raised:
        uo.set_backend("paddle")
    assert "pip install" not in str(raised.value)


def test_the_backends_command_shows_builds_that_clash_or_are_too_old(installed, capsys):
    installed(tensorflow="2.20.0", tensorflow_cpu="2.21.0", paddlepaddle_gpu="3.2.2", mlx_cuda_13="0.100.0")
    capsys.readouterr()
    assert main(["backends"]) == 0
    assert [line for line in capsys.readouterr().out.splitlines() if line.startswith("!")] == [
        "! tensorflow and tensorflow-cpu overwrite each other: run pip uninstall tensorflow tensorflow-cpu, "
        "then install one",
        "! paddlepaddle-gpu 3.2.2 is too old: upgrade it to 3.3 or later",
    ]


def test_every_package_is_listed():
    roots = {"unifiedopt": "unifiedopt", "backends": "unifiedopt_backends"}
    folders = [path.parent.relative_to(ROOT).parts for root in roots for path in (ROOT / root).rglob("__init__.py")]
    assert set(SETUP["options"]["packages"].split()) == {".".join([roots[top], *rest]) for top, *rest in folders}
