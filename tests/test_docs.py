"""The manual's code runs, its output is what it shows, and its lists are complete."""

import re
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pytest

import minigrad as mg
from minigrad.ops.registry import NUMPY_FUNCTIONS

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
SOURCE = re.sub(r"\s+", " ", "".join(path.read_text(encoding="utf-8") for path in (ROOT / "minigrad").rglob("*.py")))
REFERENCE = (ROOT / "docs" / "reference.md").read_text(encoding="utf-8")


@pytest.mark.sweep
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_page_runs_and_its_links_lead_somewhere(page, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    text, names, registered = page.read_text(encoding="utf-8"), {"__name__": "page"}, set(NUMPY_FUNCTIONS)
    for language, block in re.findall(r"```(\w+)\n(.*?)```", text, re.DOTALL):
        if language == "python":
            exec(compile(block, page.name, "exec"), names)
        elif language == "py":  # An excerpt from the package.
            assert re.sub(r"\s+", " ", block) in SOURCE
        elif language == "text":
            assert block in capsys.readouterr().out
    plt.close("all")
    for function in set(NUMPY_FUNCTIONS) - registered:
        del NUMPY_FUNCTIONS[function]
    assert all((page.parent / target).exists() for target in re.findall(r'(?:\]\(|src=")([\w./-]+\.(?:md|png))', text))


@pytest.mark.parametrize("package", [mg.ops, mg.autograd], ids=lambda each: each.__name__)
def test_the_names_for_writing_layers_are_in_the_reference(package):
    assert [name for name in package.__all__ if not re.search(rf"[`.]{name}\b", REFERENCE)] == []


def test_the_table_of_numpy_functions_is_the_registry():
    listed = re.findall(r"`([\w.]+)`", REFERENCE.partition("## NumPy functions")[2])
    assert {eval(f"np.{name}", {"np": np}) for name in listed} == set(NUMPY_FUNCTIONS)


@pytest.mark.parametrize("package", [mg, mg.nn, mg.nn.functional, mg.optim, mg.plot], ids=lambda each: each.__name__)
def test_every_public_name_is_in_the_reference_and_has_a_docstring(package):
    assert [name for name in package.__all__ if not getattr(package, name).__doc__] == []
    assert [name for name in package.__all__ if not re.search(rf"[`.]{name}\b", REFERENCE)] == []
