"""Fixtures. `local` needs no Ray. `engine` is a real engine, on one Ray that the whole session shares."""

import os
import signal
import subprocess
from contextlib import ExitStack, closing

import postgres
import pytest
from spare_databases import SpareDatabases

import forerun as fr
from forerun.actors.cluster import ray_settings
from forerun.actors.cluster.private import private_ray
from forerun.storage.log.store import open_store

# A shell ignores Ctrl-C in a background job, and the programs that tests interrupt would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)
# A stray call of Ray's would start a Ray with its defaults, which contact cloud metadata addresses.
ray_settings.forbid_auto_start()


def pytest_addoption(parser):
    parser.addoption("--no-ray", action="store_true", help="leave out the tests that need Ray or a server")


def _needs_a_server(item):
    on_postgres = hasattr(item, "callspec") and item.callspec.params.get("store_url") == "postgres"
    return on_postgres or not {"shared_ray", "postgres_installed", "browser"}.isdisjoint(item.fixturenames)


def pytest_collection_modifyitems(config, items):
    if config.getoption("--no-ray"):
        left_out = set(filter(_needs_a_server, items))
        config.hook.pytest_deselected(items=list(left_out))
        items[:] = [item for item in items if item not in left_out]


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    """Ray, servers and browsers are all processes, so `--no-ray` skips a test as soon as it starts one."""
    with pytest.MonkeyPatch.context() as patch:
        if item.config.getoption("--no-ray") and not item.get_closest_marker("subprocess_without_ray"):
            patch.setattr(subprocess.Popen, "_execute_child", _skip_for_its_process)
        return (yield)


def _skip_for_its_process(*args):
    pytest.skip("it starts a process, and isn't marked subprocess_without_ray")


@pytest.fixture(autouse=True)
def _no_outside_settings(monkeypatch):
    for name in ("FORERUN_STORE", "FORERUN_KEY", "RAY_ADDRESS"):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture
def local():
    with fr.testing.local() as client:
        yield client


@pytest.fixture(scope="session")
def shared_ray():
    yield private_ray.start(num_cpus=2)
    private_ray.stop()


@pytest.fixture(scope="module")
def engine_settings():
    """A module overrides this to pass more to `init`."""
    return {}


@pytest.fixture(scope="module")
def engine(shared_ray, engine_settings, tmp_path_factory):
    settings = {"store": f"sqlite:///{tmp_path_factory.mktemp('store')}/forerun.db", **engine_settings}
    fr.shutdown()
    client = fr.init(**settings)
    client.start()
    yield client
    client.stop()
    fr.shutdown()


@pytest.fixture(scope="session")
def postgres_installed():
    if postgres.binaries() is None:
        give_up = pytest.fail if os.environ.get("FORERUN_TEST_ALL") == "1" else pytest.skip
        give_up("PostgreSQL isn't installed: there is no initdb on the PATH or under /usr/lib/postgresql")


@pytest.fixture(scope="session")
def postgres_server(postgres_installed):
    with postgres.Postgres() as server:
        yield server


@pytest.fixture(scope="session")
def spare_databases(postgres_server):
    with closing(SpareDatabases(postgres_server)) as spares:
        yield spares


@pytest.fixture
def postgres_url(spare_databases):
    """An empty database. A fixture of a wider scope calls `postgres_server.new_database()` itself."""
    yield (url := spare_databases.take())
    spare_databases.give_back(url)


@pytest.fixture(params=["sqlite", "postgres"])
def store_url(request, tmp_path):
    """Where a store can be made, on each database in turn."""
    if request.param == "postgres":
        return request.getfixturevalue("postgres_url")
    return f"sqlite:///{tmp_path}/forerun.db"


@pytest.fixture
def connect():
    """Opens stores, and closes them after the test."""
    with ExitStack() as stack:
        yield lambda url: stack.enter_context(closing(open_store(url)))


@pytest.fixture
def store(connect, store_url):
    return connect(store_url)


@pytest.fixture
def local_on_each_database(store_url, monkeypatch):
    """The testing kit, on a real store in place of its memory one."""
    monkeypatch.setattr("forerun.testing.engine.Sqlite", lambda path: open_store(store_url).db)
    with fr.testing.local() as client:
        yield client
