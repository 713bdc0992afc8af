"""Every example in the manual runs, in the order shown, every link resolves, and every name has an entry."""

import inspect
import re
import shlex

import pytest
from support import ROOT

import outlast as ol
from docs.model_table import PAGE, render_page

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples_and_links(page, run_cli):
    text, namespace, output = page.read_text(), {}, None
    for language, code in re.findall(r"^```(\w+)\n(.*?)^```", text, re.DOTALL | re.MULTILINE):
        if language == "python":
            exec(code, namespace)
        if language == "text" and output is not None:
            assert code in output
        output = None
        script = code.replace("\\\n", "") if language == "sh" else ""
        for command in re.findall(r"(?:^|bin/)outlast (.*)", script, re.MULTILINE):
            result = run_cli(*shlex.split(command))
            assert result.status == 0, result.err
            output = result.out
    for target in re.findall(r"\]\((?!http)([^)#]+)", re.sub(r"```.*?```", "", text, flags=re.DOTALL)):
        assert (page.parent / target).exists(), target


def test_model_table_matches_estimator_signatures():
    assert PAGE.read_text() == render_page(), "run python docs/model_table.py"


def test_reference_has_every_public_name():
    documented = re.findall(r"^::: outlast\.(.*)", (ROOT / "docs" / "reference.md").read_text(), re.MULTILINE)
    for name in set(ol.__all__) - set(documented):
        module = getattr(ol, name)
        assert inspect.ismodule(module), name
        assert all(member in documented or f"{name}.{member}" in documented for member in module.__all__), name
