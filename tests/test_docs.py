"""The manual's code runs, its links lead somewhere, and its reference pages are current."""

import inspect
import re
import runpy
from pathlib import Path

import pytest

import unifiedopt as uo

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def samples(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text("utf-8"), re.MULTILINE | re.DOTALL)


def needs(sample):
    """The frameworks that a sample names in its first line, as in `# needs: torch, paddle`."""
    line = re.match(r"# needs: (.*)", sample)
    return tuple(sorted(re.findall(r"\w+", line[1]))) if line else ()


@pytest.mark.parametrize(
    ("page", "frameworks"),
    [
        pytest.param(page, needed, id="-".join([page.name, *needed]), marks=pytest.mark.backend(*needed))
        for page in PAGES
        for needed in sorted(set(map(needs, samples(page))))
    ],
)
def test_samples_run(page, frameworks, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    scope = {"__name__": "__main__"}
    chosen = [sample for sample in samples(page) if set(needs(sample)) <= set(frameworks)]
    while needs(chosen[-1]) != frameworks:  # what follows is run by another of these tests
        chosen.pop()
    for sample in chosen:
        exec(compile(sample, page.name, "exec"), scope)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files(page):
    prose = re.sub(r"^```.*?^```|`[^`\n]*`", "", page.read_text("utf-8"), flags=re.MULTILINE | re.DOTALL)
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", prose)
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text("utf-8")
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in readme] == []


def test_the_page_of_optimizers_is_current():
    page = runpy.run_path(str(ROOT / "docs" / "make_optimizers.py"))["page"]()
    assert page == (ROOT / "docs" / "optimizers.md").read_text("utf-8"), "run python docs/make_optimizers.py"


def call_of(value):
    """The arguments as the API page writes them. Empty for what it only names."""
    is_class = isinstance(value, type)
    if not callable(value) or value in (uo.Optimizer, uo.Pairs, uo.schedules.Schedule):
        return ""
    if is_class and (issubclass(value, Exception) or value.__name__.endswith("Config")):
        return ""
    shown = [
        parameter.replace(annotation=parameter.empty)
        for name, parameter in inspect.signature(value).parameters.items()
        if name != "self" and not (is_class and issubclass(value, uo.Optimizer) and value.options[name].kw_only)
    ]
    return str(inspect.Signature(shown)).replace("'", '"')


def test_the_api_page_has_every_public_name_with_its_signature():
    page = " ".join((ROOT / "docs" / "api.md").read_text("utf-8").split())
    wanted = [
        rf"\b{prefix}\.{name}\b{re.escape(call_of(getattr(module, name)))}"
        for prefix, module in {"uo": uo, "ops": uo.ops, "schedules": uo.schedules}.items()
        for name in module.__all__
    ]
    wanted += [
        rf"`(opt\.|Optimizer\.)?{name}{re.escape(call_of(getattr(uo.Optimizer, name)))}`"
        for name in dir(uo.Optimizer)
        if not name.startswith("_")
    ]
    assert [pattern for pattern in wanted if not re.search(pattern, page)] == []
