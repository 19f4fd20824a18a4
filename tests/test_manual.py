"""Every snippet and example runs."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import octl
from octl.core.method import KINDS
from octl.study.methods import every_method

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
EXAMPLES = sorted(p for p in (ROOT / "examples").rglob("*.py") if not p.name.startswith("_"))

# The others are run, and their results checked, with the feedback tests.
_CHECKED = (ROOT / "tests/feedback/test_examples.py").read_text("utf-8")
UNCHECKED = [script for script in EXAMPLES if f'example("{script.stem}")' not in _CHECKED]


def snippets(page):
    return "\n".join(
        re.findall(r"^```python\n(.*?)^```", page.read_text("utf-8"), re.DOTALL | re.MULTILINE)
    )


def run(script, folder):
    settings = os.environ | {"MPLBACKEND": "Agg", "OCTL_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
    done = subprocess.run(
        [sys.executable, script], cwd=folder, env=settings, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr


@pytest.mark.slow
@pytest.mark.parametrize("page", [page for page in PAGES if snippets(page)], ids=lambda p: p.name)
def test_a_page_runs(page, tmp_path):
    (tmp_path / "page.py").write_text(snippets(page), "utf-8")
    run("page.py", tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("script", UNCHECKED, ids=lambda p: f"{p.parent.name}/{p.name}")
def test_an_example_runs(script, tmp_path):
    run(script, tmp_path)


@pytest.mark.parametrize("page", PAGES, ids=lambda p: p.name)
def test_links_lead_somewhere(page):
    text = re.sub(r"```.*?```|`[^`]*`", "", page.read_text("utf-8"), flags=re.DOTALL)
    links = re.findall(r"\]\((?!https?:)([^)#]+)", text)
    assert [link for link in links if not (page.parent / link).exists()] == []


def test_the_table_of_methods_is_the_codes():
    table = re.search(
        r"^\| Supports .*?\n\n", (ROOT / "docs/methods.md").read_text("utf-8"), re.S | re.M
    )
    header, _, *rows = (line.split("|")[1:-1] for line in table[0].strip().splitlines())
    features = [octl.Feature(row[0].strip()) for row in rows]
    assert set(octl.Feature) - set(features) <= KINDS
    for k, name in enumerate(header[1:], 1):
        ticked = {f for f, row in zip(features, rows, strict=True) if row[k].strip()}
        assert ticked == every_method()[name.strip(" `")].supports & set(features), name


def test_the_course_lists_its_labs():
    listed = re.findall(r"`(\d\d_\w+\.py)`", (ROOT / "docs/course.md").read_text("utf-8"))
    assert listed == [script.name for script in EXAMPLES if script.parent.name == "labs"]
