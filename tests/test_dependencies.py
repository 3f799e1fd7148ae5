"""What an install brings is what the product imports, and a library in an extra is needed only by its feature."""

import ast
import os
import subprocess
import sys
import tomllib
from importlib.metadata import packages_distributions

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests.support.build import PROJECT, search_path

PACKAGES = {"broker", "adapters", "gateway"}
DECLARED = tomllib.loads((PROJECT / "pyproject.toml").read_text())["project"]
EXTRAS = DECLARED["optional-dependencies"]


def imported_libraries():
    modules = set()
    for path in (path for package in PACKAGES for path in (PROJECT / package).rglob("*.py")):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                names = [node.module] if isinstance(node, ast.ImportFrom) else [each.name for each in node.names]
                modules.update(name.partition(".")[0] for name in names)
    owners = packages_distributions()
    return {canonicalize_name(owners[module][0]) for module in modules - PACKAGES - sys.stdlib_module_names}


def test_what_is_imported_is_declared_and_nothing_else():
    optional = [each for extra in Requirement(*EXTRAS["all"]).extras for each in EXTRAS[extra]]
    declared = {canonicalize_name(Requirement(each).name) for each in DECLARED["dependencies"] + optional}
    assert imported_libraries() == declared


@pytest.fixture
def plain_install(tmp_path):
    """Runs a command, and the sites that it starts, as if only the required libraries were installed."""
    (tmp_path / "sitecustomize.py").write_text("import sys; sys.modules.update(psycopg=None, aio_pika=None)")
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path), search_path()])}
    return lambda *words: subprocess.run(
        [sys.executable, "-m", "gateway", *words], cwd=tmp_path, env=environment, capture_output=True, text=True
    )


@pytest.mark.parametrize("words", ["check", "run", "copy-store data postgresql://db/x --site a"])
def test_a_postgresql_store_names_the_extra_that_it_needs(plain_install, tmp_path, words):
    (tmp_path / "routes.yaml").write_text("site: a\nstore: postgresql://db/x?sslmode=require\n")
    result = plain_install(*words.split())
    assert result.returncode in (1, 2)
    assert "pip install 'crossdock[postgres]'" in result.stdout + result.stderr
    assert "Traceback" not in result.stderr


@pytest.mark.slow
def test_the_demo_and_its_sites_need_no_extra(plain_install):
    result = plain_install("demo", "--quick")
    assert result.returncode == 0, result.stdout + result.stderr
    assert "0 lost, 0 repeated" in result.stdout
