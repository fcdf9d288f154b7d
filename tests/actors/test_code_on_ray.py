"""Whose code and whose files a run gets, on a real engine that outlives the programs which start runs."""

import shutil
from textwrap import dedent

import pytest
from harness import Program, script
from wheels import install

import forerun as fr
from forerun.storage.admin import queries
from forerun.storage.codec.blobs import code_key
from forerun.storage.log.store import get_blob
from forerun.workflows.code import snapshot

FLOWS = """
    import importlib.resources, os
    from pathlib import Path

    import forerun as fr
    import ray

    def seen():
        import shop_tools
        (query,) = (Path(__file__).parent / "sql").glob("*.sql")
        with open(query) as file:
            return {
                file.read(),
                importlib.resources.files("shop").joinpath("sql/top.sql").read_text(),
                importlib.resources.files("shop.mail").joinpath("hello.txt").read_text(),
                shop_tools.VERSION,
                os.environ["RELEASE"],
            }

    class Reader:
        def read(self):
            return seen()

    reader = fr.route("reader", {"only": fr.candidate(Reader)})

    @fr.step
    def inline():
        return seen()

    @fr.step(num_cpus=0.1)
    def remote():
        return seen()

    @ray.remote(num_cpus=0)
    def task(depth):
        if depth:
            return ray.get(task.options(runtime_env={"env_vars": {"OWN": "1"}}).remote(depth - 1))
        return os.environ["OWN"] and seen()

    @fr.step
    def nested():
        actor = ray.remote(Reader).options(runtime_env={"env_vars": {"OWN": "1"}}).remote()
        return set.union(*ray.get([task.remote(1), actor.read.remote()]))

    @fr.step
    def dataset():
        rows = ray.data.range(2, override_num_blocks=1).map(lambda row: {"seen": "".join(seen())})
        return {row["seen"] for row in rows.take_all()}

    @fr.workflow
    async def look(with_data: bool = False):
        await fr.hook("go")
        found = [await inline(), await remote(), await reader.read(), await nested()]
        return [*found, await dataset()] if with_data else found
"""


def shop(version):
    return {
        "shop/__init__.py": "",
        "shop/flows.py": dedent(FLOWS),
        "shop/sql/top.sql": version,
        "shop/mail/__init__.py": "",
        "shop/mail/hello.txt": version,
        "shop/.env": "KEY=hunter2",
        "shop_tools.py": f"VERSION = {version!r}",
    }


@pytest.fixture
def run_program(engine, tmp_path):
    def run(*args, **env):
        with Program(tmp_path, *args, FORERUN_STORE=engine.transport.address.url, **env) as program:
            return program.output().strip()

    return run


def finish(run_id):
    run = fr.get_run(run_id)
    run.send("go", None)
    return run.result(timeout=150)


def test_each_run_keeps_the_installed_version_that_it_started_on(engine, run_program, tmp_path):
    site = tmp_path / "site-packages"
    for version in "12":
        install(site, "shop", version, shop(version))
        start = f"from shop.flows import look; look.options(id='installed-{version}').start({version} == 1)"
        run_program("-c", start, PYTHONPATH=str(site), RELEASE=version)
    shutil.rmtree(site)
    assert finish("installed-2") == [{"2"}] * 4
    assert finish("installed-1") == [{"1"}] * 5
    version = engine.access.call(queries.get_run, "installed-1").version
    assert b"hunter2" not in snapshot.unpack(engine.access.call(get_blob, code_key(version)))[1].encode()


def test_a_checkout_s_data_travels_too(run_program, tmp_path):
    for path, text in shop("3").items():
        (file := tmp_path / "src" / path).parent.mkdir(parents=True, exist_ok=True)
        file.write_text(text)
    run_program(
        "-c",
        "from shop.flows import look; look.options(id='checkout').start()",
        PYTHONPATH="src",
        RELEASE="3",
    )
    shutil.rmtree(tmp_path / "src")
    assert finish("checkout") == [{"3"}] * 4


def test_two_copies_of_a_script_each_find_their_own_neighbours(run_program, tmp_path):
    source = """
        from pathlib import Path
        import forerun as fr

        @fr.step
        def read():
            return (Path(__file__).parent / "prompt.txt").read_text()

        @fr.workflow
        async def ask():
            return await read()

        if __name__ == "__main__":
            print(ask.run())
    """
    for name in ("left", "right"):
        (folder := tmp_path / name).mkdir()
        (folder / "prompt.txt").write_text(name)
        assert run_program(folder / script(folder, source)) == name
