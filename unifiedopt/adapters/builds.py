"""Frameworks whose CPU and GPU builds are separate distributions of the same files.

pip writes one over another without a word, so no extra installs any of them: the user chooses.
"""

from typing import NamedTuple


class Builds(NamedTuple):
    names: tuple[str, ...]
    """The distributions that overwrite each other."""
    oldest: str
    advice: str
    """How to install one, with a place for the oldest version."""


BUILDS = {
    # 2.15 is tied to Keras 2.
    "tensorflow": Builds(
        ("tensorflow", "tensorflow-cpu", "tensorflow-rocm", "tf-nightly", "tf-nightly-cpu", "tf-nightly-rocm"),
        "2.16.1",
        'run pip install "tensorflow>={}" ".[tensorflow]" in the unifiedopt folder (tensorflow[and-cuda] for CUDA)',
    ),
    # 3.2 cannot pickle a parameter, and 3.1 does not round to the nearest float16.
    "paddle": Builds(
        ("paddlepaddle", "paddlepaddle-gpu", "paddlepaddle-xpu", "paddlepaddle-dcu"),
        "3.3",
        'run pip install "paddlepaddle>={}" (paddlepaddle-gpu for CUDA)',
    ),
    # Older ones are untested.
    "mlx": Builds(
        ("mlx-cpu", "mlx-cuda-12", "mlx-cuda-13", "mlx-metal"),
        "0.32.5",
        'run pip install "mlx[cpu]>={}" (mlx[cuda13] for CUDA)',
    ),
}


def installed(framework: str) -> dict[str, str]:
    """The version of each of its builds that is installed."""
    from importlib import metadata

    names = BUILDS[framework].names if framework in BUILDS else (framework,)
    return {name: found.version for name in names for found in reversed(list(metadata.distributions(name=name)))}


def advice(framework: str) -> str:
    """What to do if it cannot be imported. A GPU build that lacks its driver must not get a CPU build on top."""
    if found := installed(framework):
        return clash(framework) or f"repair or reinstall {min(found)}"
    return BUILDS[framework].advice.format(BUILDS[framework].oldest)


def clash(framework: str) -> str | None:
    if len(found := installed(framework)) < 2:
        return None
    return f"{' and '.join(found)} overwrite each other: run pip uninstall {' '.join(found)}, then install one"
