"""Sources that cannot be read, or are past the limits."""

import subprocess
import sys

import pytest

import unifiedopt as uo
from unifiedopt.config.syntax.document import MAX_BYTES, MAX_VALUES


def doubling(template):
    return "a0: &a0 {x: 1}\n" + "".join(f"a{i + 1}: &a{i + 1} {template.replace('@', f'*a{i}')}\n" for i in range(50))


FILES = {
    "large.config": ("#" * (MAX_BYTES + 1), "at most 4 MiB"),
    "many.json": ("[" + "1," * MAX_VALUES + "1]", "at most 200,000 values"),
    "deep.config": ("a {" * 100_000, "64 levels"),
    "deep.json": ("[" * 100_000, "64 levels"),
    "closed.json": ("[" * 70 + "]" * 70, "64 levels"),
    "deep.yaml": ("- " * 100_000, "64 levels|nesting depth"),
    "closed.yaml": ("[" * 70 + "]" * 70, "64 levels"),
    "aliases.yaml": (doubling("[@, @]"), "aliases expanded"),
    "merges.yaml": (doubling("{<<: [@, @]}"), "aliases expanded"),
    "chain.yaml": (doubling("[[@]]"), "64 levels"),
    "loop.yaml": ("a: &a [*a]", "without end"),
    "digits.json": ("1" * 5000, "too many digits"),
    "broken.json": ('{\n"a": }', "line 2: not valid JSON"),
    "list.yaml": ("- 1", "must be a section"),
    "control.yaml": ("a: \x07", "not valid YAML"),
    "wide.yaml": ("a: 1".encode("utf-16").decode("latin-1"), "save it as UTF-8"),
    "yaml.txt": ("trainer:\n  optimizer_config:\n    a: 1", "need their suffix"),
}


@pytest.mark.parametrize("name", FILES)
def test_refused_files(name, tmp_path):
    text, message = FILES[name]
    (tmp_path / name).write_text(text, encoding="latin-1")
    with pytest.raises(uo.UnifiedOptError, match=f"{name}.*({message})"):
        uo.from_config(tmp_path / name)


def test_refused_sources(tmp_path):
    endless = {}
    endless["optimizer"] = endless
    for source, kind, message in [
        (tmp_path / "absent.yaml", FileNotFoundError, "absent.yaml"),
        (tmp_path, OSError, tmp_path.name),
        ("optimizer {\n}", ValueError, "path of a file"),
        (None, TypeError, "a path, a dict or a config dataclass"),
        (uo.SGDConfig, TypeError, "a path, a dict or a config dataclass"),
        (endless, ValueError, "64 levels"),
    ]:
        with pytest.raises(kind, match=message) as caught:
            uo.from_config(source)
        assert isinstance(caught.value, uo.UnifiedOptError)


def test_reading_a_config_imports_no_framework(tmp_path):
    (tmp_path / "a.config").write_text("ftrl_optimizer { learning_rate { constant_learning_rate {} } }")
    script = "import sys, unifiedopt; unifiedopt.config.from_config('a.config'); print(*sys.modules)"
    run = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True, check=True)
    assert {"google.protobuf", "tensorflow", "torch", "paddle", "jax"} & set(run.stdout.split()) == {"google.protobuf"}
