"""Every example in the docstrings, the README and the manual runs."""

import doctest
import importlib
import pkgutil
import re
from pathlib import Path

import pytest

import gradfit as gf
from tests.helpers import normalize_whitespace

REPOSITORY_ROOT = Path(__file__).parents[1]


def extract_code_blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)


PAGES_WITH_EXAMPLES = [
    page
    for page in (REPOSITORY_ROOT / "README.md", *sorted((REPOSITORY_ROOT / "docs").glob("*.md")))
    if extract_code_blocks(page, "python")
]


def test_doctests_pass():
    names = [module.name for module in pkgutil.walk_packages(gf.__path__, "gradfit.")]
    results = [doctest.testmod(importlib.import_module(name)) for name in names]
    assert sum(result.attempted for result in results) > 0
    assert sum(result.failed for result in results) == 0


def test_readme_and_manual_examples_are_collected():
    assert {page.parent for page in PAGES_WITH_EXAMPLES} == {
        REPOSITORY_ROOT,
        REPOSITORY_ROOT / "docs",
    }


@pytest.mark.parametrize("page", PAGES_WITH_EXAMPLES, ids=lambda page: page.name)
def test_examples_print_documented_output(page, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {}
    exec("\n".join(extract_code_blocks(page, "python")), namespace)
    for run_test in (value for name, value in namespace.items() if name.startswith("test_")):
        run_test()
    output = normalize_whitespace(capsys.readouterr().out)
    for expected in extract_code_blocks(page, "output"):
        assert normalize_whitespace(expected) in output
