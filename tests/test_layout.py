"""What each folder may import and call."""

import ast
import re
import subprocess
import sys
from graphlib import CycleError, TopologicalSorter
from importlib.util import resolve_name
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parent.parent
FOLDERS = ("storage", "workflows", "actors")
LEAVES = "errors|checks"
# What each folder may import from Forerun, besides the leaves. The longest match decides.
OWN_IMPORTS = {
    "storage": "",
    "storage/codec": r"storage\.codec",
    "storage/model": r"storage\.(codec|model)",
    "storage/db": r"storage\.(codec|model|db)",
    "storage/log": r"storage\.(codec|model|db|log)",
    "storage/admin": "storage",
    "workflows": r"workflows|storage\.(codec|model)",
    "workflows/vm": r"workflows\.(vm|define|code)|storage\.(codec|model)",
    "actors": "storage|workflows|actors",
    "forerun": r"\w+",
    "forerun/errors.py": "",
    "forerun/checks.py": "",
    "forerun/client": r"(?!cli\b|web|testing)\w+",
    "forerun/routes": r"(?!cli\b|web|testing)\w+",
    "forerun/views": r"(?!cli\b|web|testing)\w+",
    "forerun/web": r"(?!cli\b|testing)\w+",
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


def may_import(place, name):
    top = name.partition(".")[0]
    if top == "forerun":
        rule = OWN_IMPORTS[max((each for each in OWN_IMPORTS if f"{place}/".startswith(f"{each}/")), key=len)]
        return re.match(rf"forerun\.({'|'.join(filter(None, [LEAVES, rule]))})\b", name)
    # Under its bare name a folder imports in the checkout, but not once it is installed.
    return top not in FOLDERS and top not in BARRED_LIBRARIES.get(place.partition("/")[0], ())


def package_of(place):
    return ".".join(("forerun", *Path(place).parent.parts[place.startswith("forerun/") :]))


def sources():
    """Each source file's text, by its path in the checkout."""
    paths = [path for folder in (*FOLDERS, "forerun") for path in (ROOT / folder).rglob("*.py")]
    return {str(path.relative_to(ROOT)): path.read_bytes() for path in paths if path.resolve() == path}


def cycle_in(sources):
    """Some modules that import each other in a ring, also inside functions or only for the type checker."""
    modules = {
        f"{package_of(place)}.{Path(place).stem}".removesuffix(".__init__"): place for place in sources
    }
    graph = {}
    for module, place in modules.items():
        names = [name for _, name, _, _ in imports(ast.parse(sources[place]), package_of(place))]
        graph[module] = {
            name if name in modules else name.rpartition(".")[0] for name in names
        } & modules.keys()
    try:
        TopologicalSorter(graph).prepare()
    except CycleError as error:
        return error.args[1]
    return []


def faults(place, source):
    tree = ast.parse(source)
    found = list(imports(tree, package_of(place)))
    yield from (f"{line}: imports {name}" for line, name, _, _ in found if not may_import(place, name))
    if not place.startswith("workflows/"):
        return
    meanings = {local: meaning for _, _, local, meaning in found}
    for node in ast.walk(tree):
        if isinstance(node, ast.Name | ast.Attribute):
            first, dot, rest = ast.unparse(node).partition(".")
            if first in meanings and REAL_CLOCK.fullmatch(name := meanings[first] + dot + rest):
                yield f"{node.lineno}: uses {name}"


def test_each_folder_keeps_its_rules():
    assert {place.partition("/")[0] for place in sources()} == {*FOLDERS, "forerun"}
    assert [f"{place}:{fault}" for place, text in sources().items() for fault in faults(place, text)] == []


def test_no_modules_import_each_other_in_a_ring():
    assert cycle_in(sources()) == []


@pytest.mark.parametrize(
    ("folder", "source"),
    [
        ("storage/log", "def f(): import ray.util"),
        ("storage/log", "from ...workflows.define import retry"),
        ("storage/db", "from forerun.storage.log import commands"),
        ("workflows/holder", "from forerun.storage.db import sqlite"),
        ("workflows/vm", "from forerun.workflows.holder import hold"),
        ("workflows/vm", "import sqlite3"),
        ("workflows/vm", "import time as t; t.monotonic()"),
        ("workflows/vm", "from datetime import datetime; datetime.now()"),
        ("workflows/vm", "from time import time; clock = time"),
        ("actors/run", "from forerun import client"),
        ("actors/run", "import forerun"),
        ("forerun", "from storage import db"),
        ("forerun/web", "from forerun.cli import inputs"),
        ("forerun/routes", "def f(): from forerun.testing import engine"),
    ],
)
def test_a_broken_rule_is_noticed(folder, source):
    assert len(list(faults(f"{folder}/module.py", source))) == 1


@pytest.mark.parametrize("back", ["def f(): from forerun.storage import a", "if False: from .a import A"])
def test_a_hidden_ring_is_noticed(back):
    files = {"storage/a.py": "import forerun.storage.b", "storage/b.py": back}
    assert set(cycle_in(files)) == {"forerun.storage.a", "forerun.storage.b"}


def test_the_package_links_to_the_folders():
    assert [str((ROOT / "forerun" / name).readlink()) for name in FOLDERS] == [f"../{n}" for n in FOLDERS]


def test_importing_forerun_loads_no_heavy_library():
    heavy = {"ray", "pydantic", "jsonschema", "numpy", "psycopg"}
    code = f"import sys, forerun; print(*{heavy} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).split() == []
