"""What each folder may import and call."""

import ast
import re
import subprocess
import sys
from importlib.util import resolve_name
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parent.parent
FOLDERS = ("storage", "workflows", "actors")
DATA_MODULES = (
    "errors|events|requests|protocol|values|failures|classes|blobs|schemas|decimals|limits|standard_types"
)
OWN_IMPORTS = {
    "storage": "storage",
    "workflows": rf"workflows|storage\.({DATA_MODULES})",
    "actors": "storage|workflows|actors",
    "forerun": r"\w+",
}
BARRED_LIBRARIES = {"storage": {"ray"}, "workflows": {"ray", "sqlite3", "psycopg", "psycopg_pool"}}
REAL_CLOCK = re.compile(
    r"time\.(sleep|(time|monotonic|perf_counter|process_time|thread_time|clock_gettime)(_ns)?)"
    r"|datetime\.(datetime|date)\.(now|utcnow|today)"
)


def imports(tree, package):
    """Yields the line, the full name, the local name and what that stands for, also inside functions."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            for alias in node.names:
                bound = alias.name if alias.asname else alias.name.partition(".")[0]
                yield node.lineno, alias.name, alias.asname or bound, bound
        elif isinstance(node, ast.ImportFrom):
            module = resolve_name("." * node.level + (node.module or ""), package)
            for alias in node.names:
                name = f"{module}.{alias.name}"
                yield node.lineno, name, alias.asname or alias.name, name


def may_import(folder, name):
    top = name.partition(".")[0]
    if top == "forerun":
        return folder == "forerun" or re.match(rf"forerun\.({OWN_IMPORTS[folder]})\b", name)
    # Under its bare name a folder imports in the checkout, but not once it is installed.
    return top not in FOLDERS and top not in BARRED_LIBRARIES.get(folder, ())


def faults(folder, source, package):
    tree = ast.parse(source)
    found = list(imports(tree, package))
    yield from (f"{line}: imports {name}" for line, name, _, _ in found if not may_import(folder, name))
    if folder != "workflows":
        return
    meanings = {local: meaning for _, _, local, meaning in found}
    for node in ast.walk(tree):
        if isinstance(node, ast.Name | ast.Attribute):
            first, dot, rest = ast.unparse(node).partition(".")
            if first in meanings and REAL_CLOCK.fullmatch(name := meanings[first] + dot + rest):
                yield f"{node.lineno}: uses {name}"


@pytest.mark.parametrize("folder", OWN_IMPORTS)
def test_folder_keeps_its_rules(folder):
    paths = [path for path in (ROOT / folder).rglob("*.py") if path.resolve().is_relative_to(ROOT / folder)]
    assert paths
    found = []
    for path in paths:
        relative = path.relative_to(ROOT)
        package = ".".join(("forerun", *relative.parent.parts[folder == "forerun" :]))
        found += [f"{relative}:{fault}" for fault in faults(folder, path.read_bytes(), package)]
    assert found == []


@pytest.mark.parametrize(
    ("folder", "source"),
    [
        ("storage", "def f(): import ray.util"),
        ("storage", "from ..workflows import retry"),
        ("workflows", "from forerun.storage import sqlite"),
        ("workflows", "import sqlite3"),
        ("workflows", "import time as t; t.monotonic()"),
        ("workflows", "from datetime import datetime; datetime.now()"),
        ("workflows", "from time import time; clock = time"),
        ("actors", "from forerun import client"),
        ("actors", "import forerun"),
        ("forerun", "from storage import errors"),
    ],
)
def test_a_broken_rule_is_noticed(folder, source):
    assert len(list(faults(folder, source, f"forerun.{folder}"))) == 1


def test_the_package_links_to_the_folders():
    assert [str((ROOT / "forerun" / name).readlink()) for name in FOLDERS] == [f"../{n}" for n in FOLDERS]


def test_importing_forerun_loads_no_heavy_library():
    heavy = {"ray", "pydantic", "jsonschema", "numpy", "psycopg"}
    code = f"import sys, forerun; print(*{heavy} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).split() == []
