"""The manual's code runs, its links lead somewhere, and its generated page is current."""

import re
import runpy
from pathlib import Path

import pytest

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
