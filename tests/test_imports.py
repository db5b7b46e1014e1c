"""Imports go one way, within a package and between the three. Those inside functions count too."""

import ast
import graphlib
import importlib.util
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PACKAGES = {"pallas_kernels": "pallas_kernels", "fp8jax": "fp8jax", "fp8jax_train": "train"}  # lowest first
FILES = {
    ".".join((name, *path.relative_to(ROOT / folder).with_suffix("").parts)).removesuffix(".__init__"): path
    for name, folder in PACKAGES.items()
    for path in (ROOT / folder).rglob("*.py")
}


def imported_by(module):
    package = module if FILES[module].name == "__init__.py" else module.rpartition(".")[0]
    for node in ast.walk(ast.parse(FILES[module].read_bytes())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{base}.{alias.name}" if f"{base}.{alias.name}" in FILES else base for alias in node.names)


GRAPH = {module: {name for name in imported_by(module) if name in FILES} for module in FILES}


def test_there_is_no_import_circle():
    try:
        graphlib.TopologicalSorter(GRAPH).prepare()
    except graphlib.CycleError as error:
        pytest.fail(" <- ".join(error.args[1]))


def test_no_package_imports_a_higher_one():
    def rank(module):
        return list(PACKAGES).index(module.partition(".")[0])

    assert [(module, name) for module, names in GRAPH.items() for name in names if rank(name) > rank(module)] == []


FOLDERS = "_quant _sharding _gpus _backends _core _ops _transforms _perf _layers nnx linen optim checkpoint"


def test_a_folder_of_the_library_imports_only_those_before_it():
    def rank(module):
        package, _, rest = module.partition(".")
        return FOLDERS.split().index(rest.partition(".")[0]) if package == "fp8jax" and rest else -1

    pairs = [(module, name) for module, names in GRAPH.items() for name in names if rank(module) >= 0]
    assert [(module, name) for module, name in pairs if rank(name) > rank(module) or name == "fp8jax"] == []


def test_the_folders_of_the_trainer_form_no_circle():
    def folder(module):
        if module == "fp8jax_train.config.load":  # It reads stored runs and models, so it stands above their folders.
            return module
        return module.split(".")[1] if module.startswith("fp8jax_train.") else None

    graph = {}
    for module, names in GRAPH.items():
        graph.setdefault(folder(module), set()).update({folder(name) for name in names} - {folder(module), None})
    graphlib.TopologicalSorter(graph).prepare()


def test_nothing_reads_bytecode_frames_or_closures():
    reading = re.compile(
        r"\bimport dis\b|walk_stack|_getframe|currentframe|inspect\.stack|f_locals|__code__|__closure__"
    )
    assert [module for module, path in FILES.items() if reading.search(path.read_text(encoding="utf-8"))] == []
