"""`unifiedopt backends`. It imports no framework, so it answers at once."""

import argparse
import importlib.util
from importlib import metadata

from unifiedopt.adapters import registry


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
    # Builds go under several names, such as tensorflow-cpu and paddlepaddle-gpu.
    stem = "paddlepaddle" if name == "paddle" else name
    builds = (found for suffix in ("", "-cpu", "-gpu") for found in metadata.distributions(name=stem + suffix))
    return next((build.version for build in builds), "?")
