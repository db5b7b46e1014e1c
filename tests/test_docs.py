"""The documentation's examples run, and its reference lists what the library exports."""

import doctest
import importlib
import pkgutil
import re
from pathlib import Path

import jax
import pytest

import fp8jax
from tests.pallas_kernels.backends import on_an_h100

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]
EXAMPLE = re.compile(r"^```python\n(.*?)^```$", re.MULTILINE | re.DOTALL)
PUBLIC_MODULES = ["fp8jax", *(f"fp8jax.{m.name}" for m in pkgutil.iter_modules(fp8jax.__path__) if m.name[0] != "_")]


def text_of(page):
    return page.read_text(encoding="utf-8")


@pytest.mark.parametrize("page", [page for page in PAGES if EXAMPLE.search(text_of(page))], ids=lambda page: page.name)
def test_the_examples_of_a_page_run_in_order(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text, namespace = text_of(page), {"__name__": "__main__"}
    for example in EXAMPLE.finditer(text):
        lines_above = "\n" * text.count("\n", 0, example.start(1))  # so that a traceback has the page's line numbers
        exec(compile(lines_above + example[1], str(page), "exec"), namespace)


@on_an_h100
def test_the_readme_estimates_what_a_model_gains():
    (example,) = re.findall(r"^```py\n(.*?)^```$", text_of(ROOT / "README.md"), re.MULTILINE | re.DOTALL)
    exec(example, names := {"jax": jax, "jnp": jax.numpy, "fp8jax": fp8jax})
    assert 1.3 < names["bf16"] / names["fp8"] < 2


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files_and_headings(page):
    def anchors(path):
        headings = re.findall(r"^#+ (.*)$", EXAMPLE.sub("", text_of(path)), re.MULTILINE)
        return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]

    links = re.findall(r"\]\((?!\w+:)([^)#]*)#?([^)]*)\)", EXAMPLE.sub("", text_of(page)))
    targets = [(page.parent / file if file else page, anchor) for file, anchor in links]
    assert [(path, name) for path, name in targets if not path.exists() or (name and name not in anchors(path))] == []


def test_the_architecture_page_names_the_files_that_a_tensor_passes():
    files = re.findall(r"^\| \d+ \| `(\S+)` \|", text_of(ROOT / "docs/architecture.md"), re.MULTILINE)
    assert 0 < len(files) <= 15
    assert [file for file in files if not (ROOT / file).is_file()] == []


@pytest.mark.parametrize("name", PUBLIC_MODULES)
def test_the_reference_lists_exactly_the_exports(name):
    sections = dict(
        re.findall(r"^## `(\S+)`\n(.*?)(?=^## |\Z)", text_of(ROOT / "docs/api.md"), re.MULTILINE | re.DOTALL)
    )
    first_cells = re.findall(r"^\| (`.*?) \|", sections[name], re.MULTILINE)
    listed = [entry for cell in first_cells for entry in re.findall(r"`(\w+)[^`]*`", cell)]
    assert sorted(listed) == sorted(importlib.import_module(name).__all__)


def test_the_examples_in_docstrings_are_right():
    exports = [
        getattr(module, name) for module in map(importlib.import_module, PUBLIC_MODULES) for name in module.__all__
    ]
    runner, finder = doctest.DocTestRunner(), doctest.DocTestFinder(recurse=False)
    for export in exports:
        if callable(export) and ">>>" in (export.__doc__ or ""):
            runner.run(*finder.find(export))
    assert runner.tries > 0
    assert runner.failures == 0
