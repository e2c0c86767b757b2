"""`unifiedopt backends`. It imports no framework, so it answers at once."""

import argparse
import importlib.util
import re
from importlib import metadata

from unifiedopt.adapters import builds, registry


def configure(parser: argparse.ArgumentParser) -> None:
    pass


def run(args: argparse.Namespace) -> int:
    selected = registry.selected()
    for name in registry.entry_points():
        version = installed_version(name)
        status = f"installed  {version}" if version else f"missing    {registry.install_hint(name)}"
        print(f"{'*' if name == (selected or registry.DEFAULT) else ' '} {name:<12}{status}")
    chooser = registry.VARIABLE if selected else f"default; set {registry.VARIABLE} to change it"
    print(f"\n* selected by {chooser}")
    for name in builds.BUILDS:
        if problem := builds.clash(name) or _too_old(name):
            print(f"! {problem}")
    if selected and not installed_version(selected):
        registry.load(selected)  # raises the error that says what to install
    return 0


def installed_version(name: str) -> str | None:
    """The framework's version, or for another party's backend that of its package."""
    if name not in registry.BUILT_IN:
        package = registry.entry_points()[name].dist
        return f"{package.name} {package.version}" if package else "?"
    if importlib.util.find_spec(name) is None:
        return None
    versions = (found.version for found in metadata.distributions(name=name))
    return next(versions, None) or next(iter(builds.installed(name).values()), "?")


def _too_old(name: str) -> str | None:
    """No extra requires these frameworks, so pip does not check their versions."""
    oldest = builds.BUILDS[name].oldest
    for build, version in builds.installed(name).items():
        if [0, 0, 0] < _numbers(version) < _numbers(oldest):  # Paddle built from source is 0.0.0
            return f"{build} {version} is too old: upgrade it to {oldest} or later"
    return None


def _numbers(version: str) -> list[int]:
    return [int(part) for part in re.findall(r"\d+", version)[:3]]
