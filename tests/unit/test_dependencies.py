"""What the package imports, it declares."""

import ast
import re
import sys
from importlib.metadata import packages_distributions
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


def normal(requirement):
    return re.sub(r"[._]", "-", re.match(r"[\w.-]+", requirement)[0]).lower()


def test_every_import_is_declared():
    project = pytest.importorskip("tomllib").loads((ROOT / "pyproject.toml").read_text())["project"]
    groups = [project["dependencies"], *project["optional-dependencies"].values()]
    declared = {normal(requirement) for group in groups for requirement in group}
    nodes = [node for path in (ROOT / "leakguard").rglob("*.py") for node in ast.parse(path.read_text()).body]
    modules = [node.module for node in nodes if isinstance(node, ast.ImportFrom)]
    modules += [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    foreign = {name.partition(".")[0] for name in modules} - {"leakguard", *sys.stdlib_module_names}
    providers = packages_distributions()
    assert {name for name in foreign if declared.isdisjoint(map(normal, providers.get(name, [name])))} == set()
