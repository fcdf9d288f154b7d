"""Code snapshots, captured and installed in real processes."""

import os
import subprocess
import sys
import zlib
from textwrap import dedent

import msgpack
import pytest

pytestmark = pytest.mark.subprocess_without_ray

PRELUDE = "from forerun.workflows.code.snapshot import *\n"
FLOW = PRELUDE + "def flow(): return 'original'\nnote_definition(flow)\n"
SAVE = "s = capture(flow); check_guard(s); open('snapshot', 'wb').write(s.data); print(s.version)"
MAIN = f"if __name__ == '__main__':\n    {SAVE}\n"
INSTALL = PRELUDE + "install(open('snapshot', 'rb').read())\n"


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path)


class Project:
    def __init__(self, folder):
        self.folder = folder

    def write(self, files):
        for name, text in files.items():
            path = self.folder / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(text if isinstance(text, bytes) else text.encode())

    def python(self, *args, **env):
        env = {**os.environ, "PYTHONDONTWRITEBYTECODE": "", **env}
        command = [sys.executable, *args]
        return subprocess.run(command, cwd=self.folder, env=env, capture_output=True, text=True)

    def run(self, *args, **env):
        done = self.python(*args, **env)
        assert done.returncode == 0, done.stderr
        return done.stdout.strip()

    def refusal(self, *args, **env):
        done = self.python(*args, **env)
        assert done.returncode == 1, done.stdout
        return done.stderr.splitlines()[-1].removeprefix("forerun.errors.")

    def shipped(self):
        return {name for name, _ in msgpack.unpackb(zlib.decompress((self.folder / "snapshot").read_bytes()))}


def test_ships_what_the_module_needs_and_nothing_else(project):
    imports = """
        import importlib, json, msgpack, editable, library
        from shop import prices
        def later():
            import space.inner.lazy, missing, data
        from stars import *
    """
    project.write(
        {
            "app.py": dedent(imports) + FLOW + MAIN,
            "shop/__init__.py": "",
            "shop/prices.py": "from .tax import RATE\ndef f(): importlib.import_module('plugin')",
            "shop/tax.py": "RATE = 1",
            "shop/unused.py": "",
            "stars/__init__.py": "__all__ = ['one']",
            "stars/one.py": "",
            "space/inner/lazy.py": "raise SystemExit('capture must not import this')",
            "plugin.py": "def broken(:",
            "unrelated.py": "",
            "data/rows.csv": "",
            ".env": "SECRET=1",
            "elsewhere/src/editable.py": "",
            "venv/lib/site-packages/library.py": "",
        }
    )
    project.run("app.py", PYTHONPATH=os.pathsep.join(["elsewhere/src", "venv/lib/site-packages"]))
    assert project.shipped() == {
        *("app", "editable", "plugin", "shop", "shop.prices", "shop.tax", "stars", "stars.one"),
        *("space", "space.inner", "space.inner.lazy"),
    }
    code = "import shop.prices\ntry: import space.inner.lazy\nexcept SystemExit: print(shop.prices.RATE)"
    assert project.run("-P", "-c", INSTALL + code) == "1"


def test_version_depends_on_the_source_alone(project):
    app = "def later(): import helper\n" + FLOW + MAIN
    project.write({"a/app.py": app, "a/helper.py": "", "b/app.py": app, "b/helper.py": ""})
    version = project.run("a/app.py")
    assert len(version) == 20
    assert project.run("-m", "app", PYTHONPATH="b") == version
    assert project.run("-c", f"import helper\nfrom app import *\n{SAVE}", PYTHONPATH="b") == version
    project.write({"a/helper.py": "X = 1"})
    assert project.run("a/app.py") != version


def test_installed_snapshot_wins_over_the_disk_and_shows_its_source(project):
    text = "# coding: latin-1\nimport bom\ndef flow():\n    raise ValueError('café')\nclass Model: pass\n"
    text = text.replace("\n", "\r\n")
    project.write({"pkg/__init__.py": "", "pkg/app.py": text.encode("latin-1"), "bom.py": "\ufeffX = 'é'"})
    version = project.run("-c", f"{PRELUDE}from pkg.app import flow\n{SAVE}")
    project.write({"pkg/app.py": "def flow(): pass", "pkg/new.py": "", "bom.py": "X = 'edited'"})
    code = """
        import importlib.util, inspect, traceback, bom
        flow = resolve('pkg.app:flow')
        install(capture(flow).data)
        assert bom.X == 'é' and reference(flow) == 'pkg.app:flow'
        assert inspect.getsource(flow) == "def flow():\\n    raise ValueError('café')\\n"
        assert inspect.getsource(resolve('pkg.app:Model')) == 'class Model: pass\\n'
        assert importlib.util.find_spec('pkg.new') is None
        try: flow()
        except ValueError: assert "raise ValueError('café')" in traceback.format_exc()
        print(capture(flow).version)
    """
    before = set(project.folder.rglob("*"))
    assert project.run("-c", INSTALL + dedent(code)) == version
    assert set(project.folder.rglob("*")) == before


def test_a_process_holds_one_version_and_refuses_corrupt_data(project):
    project.write({"app.py": FLOW + MAIN, "other.py": FLOW})
    project.run("app.py")
    code = f"import other\n{PRELUDE}s = capture(other.flow)\n{INSTALL}install(s.data)"
    assert project.refusal("-c", code).startswith("EngineError: This process runs code version")
    assert "corrupt" in project.refusal("-c", PRELUDE + "install(b'junk')")


def test_edits_after_the_definition_are_not_shipped(project):
    project.write({"app.py": "import helper\n" + FLOW, "helper.py": "RATE = 1"})
    edit = "open('app.py', 'w').write('x ='); import os; os.remove('helper.py')"
    project.run("-c", f"from app import *\n{edit}\n{SAVE}")
    assert project.run("-c", INSTALL + "print(resolve('app:flow')(), resolve('helper:RATE'))") == "original 1"


@pytest.mark.parametrize(
    ("before", "after", "flags"),
    [("RATE = 1", "RATE = 22", []), ("def f(): return 1", "def f(): return 2", ["-B"])],
)
def test_a_module_whose_imported_source_is_lost_is_refused(project, before, after, flags):
    project.write({"app.py": "import helper\n" + FLOW, "helper.py": before})
    code = f"import helper\nopen('helper.py', 'w').write({after!r})\nfrom app import *\n{SAVE}"
    assert "helper.py was changed or removed" in project.refusal(*flags, "-c", code)


def test_a_script_edited_while_it_starts_is_refused(project):
    project.write({"app.py": "open(__file__, 'a').write('X = 1')\n" + FLOW + MAIN})
    assert "app.py was changed or removed" in project.refusal("app.py")


def test_a_reloaded_module_gets_a_new_version(project):
    project.write({"app.py": FLOW})
    code = f"""import app, importlib\n{PRELUDE}old = capture(app.flow)
open('app.py', 'a').write('X = 1')
print(capture(importlib.reload(app).flow) != old)"""
    assert project.run("-c", code) == "True"


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("my.app.py", FLOW + MAIN, "Rename the file"),
        ("sched.py", FLOW + MAIN, "would hide the module"),
        ("app.py", PRELUDE + "def f():\n    def flow(): ...\n    capture(flow)\nf()", "local to a function"),
        ("app.py", FLOW + SAVE, "app.py:4 starts a run from top-level code"),
        ("app.py", FLOW + f"def main(): {SAVE}\nif __name__ == '__main__': pass\nmain()", "app.py:6 starts"),
        ("app.py", FLOW + "def f(): import big\n" + MAIN, "64 MiB"),
    ],
    ids=["dotted", "shadow", "local", "unguarded", "after-guard", "limit"],
)
def test_refusals_say_what_is_wrong(project, name, text, message):
    project.write({name: text})
    with open(project.folder / "big.py", "wb") as big:
        big.truncate(64 * 2**20)
    assert message in project.refusal(name)


def test_a_definition_without_a_file_is_refused(project):
    assert project.refusal("-c", FLOW + SAVE).startswith("DefinitionError: flow has no source file")


@pytest.mark.parametrize(
    "ending",
    [
        f"def main(): {SAVE}\nif '__main__' == __name__ and True: main()",
        f"def main():\n    if __name__ in ('__main__',): {SAVE}\nmain()",
        f"is_main = __name__ == '__main__'\nif is_main: {SAVE}",
    ],
    ids=["reversed", "in-function", "flag"],
)
def test_any_form_of_guard_passes(project, ending):
    project.write({"my-app.py": FLOW + ending})
    project.run("my-app.py")
    assert project.run("-c", INSTALL + "print(resolve('my-app:flow')())") == "original"


def test_a_script_outside_the_snapshot_needs_no_guard(project):
    project.write({"app.py": FLOW, "start.py": f"from app import *\n{SAVE}"})
    project.run("start.py")
    assert project.shipped() == {"app"}


def test_a_start_while_a_snapshot_is_imported_is_refused(project):
    start = "import os\nif 'START' in os.environ: check_guard(capture(flow))\n"
    project.write({"app.py": FLOW + start + MAIN})
    project.run("app.py")
    assert "app starts a run from top-level" in project.refusal(
        "-c", INSTALL + "resolve('app:flow')", START=""
    )
    assert "app.py:5 starts a run" in project.refusal("-c", "import app", START="")


def test_the_entry_script_resolves_to_itself_and_guarded_definitions_are_named(project):
    hidden = (
        "if __name__ == '__main__':\n    def hidden(): ...\n    assert resolve(reference(flow)) is flow\n"
    )
    project.write({"app.py": FLOW + hidden + MAIN})
    project.run("app.py")
    assert "doesn't define hidden" in project.refusal("-c", INSTALL + "resolve('app:hidden')")


def test_a_script_s_thread_captures_it_after_its_last_line(project):
    late = f"""
import threading
def work():
    threading.main_thread().join()
    {SAVE}
if __name__ == '__main__':
    threading.Thread(target=work).start()
"""
    project.write({"app.py": FLOW + late})
    assert project.run("app.py") and project.shipped() == {"app"}
