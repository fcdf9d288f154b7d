"""Fixtures. `local` needs no Ray. `engine` is a real engine, on one Ray that the whole session shares."""

import pytest

import forerun as fr
from forerun.actors import private_ray


@pytest.fixture(autouse=True)
def _no_outside_settings(monkeypatch):
    for name in ("FORERUN_STORE", "RAY_ADDRESS"):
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
