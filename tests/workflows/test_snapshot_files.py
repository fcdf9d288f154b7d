"""Data files and installed distributions in code snapshots."""

import hashlib
import os
import random
import shutil
import sqlite3
import subprocess
import sys
import zlib
from contextlib import closing
from textwrap import dedent

import msgpack
import pytest
from test_snapshot import FLOW, INSTALL, SAVE, Project
from wheels import extension, install

from forerun.errors import LimitExceeded
from forerun.storage.log.store import open_store
from forerun.workflows.code import bundles, snapshot

pytestmark = pytest.mark.subprocess_without_ray

SITE = "lib/site-packages"


@pytest.fixture
def project(tmp_path, monkeypatch):
    (tmp_path / "tmp").mkdir()
    monkeypatch.setenv("TMPDIR", str(tmp_path / "tmp"))
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("XDG_CONFIG_HOME", raising=False)
    return Project(tmp_path)


def travelling(package):
    return {path.partition("/")[2] for path in bundles.of_package(package.name, package).files}


def stored(project):
    return snapshot.unpack((project.folder / "snapshot").read_bytes())[1]


def test_secrets_and_litter_stay_behind_outside_a_checkout(project):
    kept = {"sql/a.sql": "", "certificate.pem": "-----BEGIN CERTIFICATE-----"}
    left = [".env", "prod.env", ".aws/keys", "secrets.json", "__pycache__/a.pyc", "a.sql~", "env/pyvenv.cfg"]
    project.write({f"shop/{name}": text for name, text in {**kept, **dict.fromkeys(left, "")}.items()})
    project.write(
        {".gitignore": "secrets.json", "outside.txt": "", "shop/id": "-----BEGIN EC PRIVATE KEY-----"}
    )
    shop = project.folder / "shop"
    links = {"queries": "sql", "b.sql": "sql/a.sql", "a": ".env", "b": "../outside.txt", "c": "c", "d": ".."}
    for name, target in links.items():
        (shop / name).symlink_to(target)
    os.mkfifo(shop / "pipe")
    open_store(f"sqlite:///{shop}/closed.db").close()
    with closing(sqlite3.connect(shop / "cities.db")) as cities:
        cities.execute("CREATE TABLE cities (name)")
    with closing(open_store(f"sqlite:///{shop}/open.db")):
        assert travelling(shop) == {*kept, "cities.db", "queries/a.sql", "b.sql"}


@pytest.mark.skipif(not shutil.which("git"), reason="there is no git")
def test_ignore_rules_agree_with_git(project):
    names = ["a", "b", "x.json"]
    paths = [f"{one}/{two}/{three}" for one in names[:2] for two in names[:2] for three in names]
    project.write({f"shop/{path}": "" for path in [*paths, "x.json", "a/x.json", "y.txt"]})
    git = ["git", "-C", project.folder]
    subprocess.run([*git, "init", "-q"], check=True)
    subprocess.run([*git, "config", "core.excludesFile", "~/mine"], check=True)
    rng = random.Random(1)

    def line():
        parts = rng.choices([*names, "shop", "*", "**", "*.json", "[ab]"], k=rng.choice([1, 1, 2, 3]))
        return rng.choice(["", "", "!", "/", "!/"]) + "/".join(parts) + rng.choice(["", "", "/"])

    for _ in range(150):
        files = ["mine", ".git/info/exclude", ".gitignore", "shop/.gitignore", "shop/a/.gitignore"]
        rules = {name: "\n".join(line() for _ in range(rng.randrange(3))) for name in files}
        project.write(rules)
        if subprocess.run([*git, "check-ignore", "-q", "shop"]).returncode:
            listed = subprocess.check_output(
                [*git, "ls-files", "-o", "--exclude-standard", "shop"], text=True
            )
            expected = {path.removeprefix("shop/") for path in listed.split() if "/." not in path}
            assert travelling(project.folder / "shop") == expected, rules


def test_a_package_in_an_ignored_folder_keeps_its_data_but_not_its_secrets(project):
    project.write({".gitignore": "build/\nkey.json", "build/.gitignore": "*"})
    project.write({"build/shop/a.sql": "", "build/shop/key.json": ""})
    assert travelling(project.folder / "build/shop") == {"a.sql"}


def test_a_package_that_is_ignored_by_name_takes_no_data(project):
    project.write({".gitignore": "shop/", "shop/key.json": "", "shop/sql/a.sql": ""})
    assert travelling(project.folder / "shop") == set()


def test_too_much_data_is_refused_by_name(project, monkeypatch):
    project.write({"shop/weights.bin": "", "shop/a.sql": ""})
    os.truncate(project.folder / "shop/weights.bin", 2**40)
    with pytest.raises(LimitExceeded, match=r"64 MiB.* are shop/weights\.bin.*\.gitignore"):
        travelling(project.folder / "shop")
    monkeypatch.setattr(bundles, "MAX_FILES", 1)
    with pytest.raises(LimitExceeded, match="shop has over 1 files"):
        travelling(project.folder / "shop")


def test_the_version_follows_the_data_and_not_the_folder(project):
    def version(folder, query):
        project.write({f"{folder}/shop/app.py": FLOW + "HERE = __file__", f"{folder}/shop/a.sql": query})
        project.write({f"{folder}/shop/.env": folder})
        return project.run("-c", f"from shop.app import *\n{SAVE}", PYTHONPATH=folder)

    assert version("one", "1") == version("two", "1") != version("two", "2")
    code = "import pkgutil; print(pkgutil.get_data('shop.app', 'a.sql'))"
    assert project.run("-c", INSTALL + code) == "b'2'"


def test_a_whole_distribution_is_pinned_and_its_neighbours_are_not(project):
    def deploy(number):
        name, binary = extension(project.folder, "fast", number)
        files = {
            "acme/shop/__init__.py": "",
            "acme/shop/app.py": "import library, acme.other\n" + FLOW,
            f"acme/shop/{name}": binary,
            "tools/__init__.py": "",
            "tools/plugin.py": f"NUMBER = {number}",
        }
        install(project.folder / SITE, "shop", number, files)
        # Bytecode goes stale only if the size differs, when both are installed within a second.
        others = dict.fromkeys(["library.py", "acme/other/__init__.py"], f"NUMBER = {number}" + "\n" * number)
        install(project.folder / SITE, "library", number, others)

    deploy(1)
    project.run("-c", f"from acme.shop.app import *\n{SAVE}", PYTHONPATH=SITE)
    deploy(2)
    look = """
        from importlib import import_module, metadata
        names = "acme.shop.fast", "tools.plugin", "library", "acme.other"
        print(metadata.version("shop"), *(import_module(name).NUMBER for name in names))
    """
    assert project.run("-c", INSTALL + dedent(look), PYTHONPATH=SITE) == "1 1 1 2 2"
    elsewhere = "import forerun.workflows.code.importer as it; it.PLATFORM = 'another'\n"
    assert project.run("-c", elsewhere + INSTALL + dedent(look), PYTHONPATH=SITE) == "1 2 1 2 2"


def test_an_upgrade_after_the_import_does_not_reach_the_snapshot(project):
    for number in "12":
        files = {"shop/__init__.py": FLOW, "shop/a.sql": number}
        install(project.folder / number / "site-packages", "shop", number, files)
    upgrade = "import os; os.rename('1', 'old'); os.rename('2', '1')"
    project.run("-c", f"from shop import *\n{upgrade}\n{SAVE}", PYTHONPATH="1/site-packages")
    assert stored(project).bundles[0].files["shop/a.sql"].data == b"1"


def test_a_script_takes_along_installed_steps_but_no_library_that_it_wraps(project):
    install(project.folder / SITE, "library", 1, {"library.py": "def get(): ..."})
    project.write({f"{SITE}/unlisted/__init__.py": FLOW, f"{SITE}/unlisted/a.sql": ""})
    project.write({"app.py": f"import library, unlisted\n{FLOW}note_definition(library.get)"})
    project.run("-c", f"from app import *\n{SAVE}", PYTHONPATH=SITE)
    assert set(stored(project).modules) == {"app", "unlisted"}
    assert [set(each.files) for each in stored(project).bundles] == [
        {"unlisted/__init__.py", "unlisted/a.sql"}
    ]


@pytest.mark.parametrize("modules", [[], [["shop", [FLOW.replace("original", "pinned").encode(), True]]]])
def test_snapshots_of_format_1_load_under_their_versions(project, modules):
    """For installed code that format's snapshot was empty, and the node's own copy ran."""
    packed = msgpack.packb(modules)
    project.write({"snapshot": zlib.compress(packed)})
    assert snapshot.pack(stored(project)).version == hashlib.sha256(packed).hexdigest()[:20]
    install(project.folder / SITE, "shop", 1, {"shop/__init__.py": FLOW})
    result = project.run("-c", INSTALL + "print(resolve('shop:flow')())", PYTHONPATH=SITE)
    assert result == ("pinned" if modules else "original")


def test_unpacked_files_are_private_shared_and_removed_once_unused(project):
    def save(text):
        project.write({"shop/__init__.py": FLOW, **{f"shop/{index}.txt": text for index in range(200)}})
        return project.run("-c", f"from shop import *\n{SAVE}")

    count = "import importlib.resources as r; print(len(list(r.files('shop').glob('*.txt'))), flush=True)"
    shelter, first = project.folder / f"tmp/forerun-code-{os.getuid()}", save("1")
    shelter.mkdir(0o700)
    (shelter / first).mkdir()  # A crash left it half written.
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "cwd": project.folder}
    users = [
        subprocess.Popen([sys.executable, "-c", f"{INSTALL}{count}; input()"], **pipes) for _ in range(3)
    ]
    try:
        assert [each.stdout.readline() for each in users] == [b"200\n"] * 3
        second = save("2")
        project.run("-c", INSTALL)
        assert set(os.listdir(shelter)) == {first, second}
    finally:
        for each in users:
            each.communicate(b"\n")
    project.run("-c", INSTALL)
    assert os.listdir(shelter) == [second]
    shelter.chmod(0o777)
    assert "not a private folder" in project.refusal("-c", INSTALL)
