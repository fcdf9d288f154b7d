"""The commands that take filters, `encrypt`, and `show` on a damaged run."""

import json
import secrets
import sys
from contextlib import closing, suppress

import cli_flows
import pytest
from click.testing import CliRunner
from store_kit import bytes_on_disk, send, start

import forerun as fr
from forerun.cli import bulk, main
from forerun.storage.admin import queries
from forerun.storage.codec.values import encode
from forerun.storage.log.store import open_store
from forerun.storage.model.requests import Kill

pytestmark = pytest.mark.subprocess_without_ray


@pytest.fixture(autouse=True)
def url(tmp_path, monkeypatch):
    """Runs 0 to 9, of which the even ones are team a's, and the first four have ended."""
    fr.shutdown()
    monkeypatch.setenv("FORERUN_STORE", url := f"sqlite:///{tmp_path}/forerun.db")
    monkeypatch.setattr(bulk, "_RUNS_A_PAGE", 2)
    with closing(open_store(url)) as store:
        for n in range(10):
            store.perform([start(str(n), encode([[f"secret {n}"], {}]), {"team": "ab"[n % 2]})])
        store.perform([Kill(str(n)) for n in range(4)])
    return url


def forerun(*words, code=0):
    result = CliRunner().invoke(main, words, catch_exceptions=False, prog_name="forerun")
    assert result.exit_code == code, result.output
    return result


def data(*words, **options):
    return json.loads(forerun(*words, "--json", **options).stdout)


def cancelling(store):
    return [n for n in range(10) if queries.get_run(store, str(n)).cancelling]


@pytest.mark.parametrize("name", ["cancel", "retry", "delete"])
@pytest.mark.parametrize(
    "words",
    [(), ("--dry-run",), ("-n", "3"), ("--match", ""), ("--workflow", ""), ("1", "--status", "running")],
)
def test_without_a_run_or_a_real_filter_nothing_happens(url, connect, name, words):
    forerun(name, *words, code=2)
    assert cancelling(connect(url)) == []


def test_cancel_takes_filters_a_limit_and_a_dry_run(url, connect, monkeypatch):
    monkeypatch.setattr(bulk, "_PROGRESS_SECONDS", 0)
    planned = data("cancel", "--attribute", "team=a", "--dry-run")
    assert planned == {"runs": ["4", "6", "8"], "refused": [], "skipped": 2, "dry_run": True}
    assert data("cancel", "5", "--dry-run")["runs"] == ["5"] and cancelling(connect(url)) == []
    result = forerun("cancel", "--match", "team=a", "--limit", "2")
    assert result.stdout == "4\n6\n" and result.stderr.startswith("2 of 2\nAsked to cancel 2 of 2 runs.")
    assert cancelling(connect(url)) == [4, 6]


def test_delete_names_the_runs_that_refuse_and_erases_the_rest(url):
    for dry_run in (["--dry-run"], []):
        assert b"secret 2" in bytes_on_disk(url)
        result = forerun("delete", "--attribute", "team=a", "--before", "5", *dry_run, code=4)
        assert result.stdout == "0\n2\n" and "refused: 4: the run '4' can't be deleted" in result.stderr
    assert b"secret 2" not in bytes_on_disk(url) and b"secret 1" in bytes_on_disk(url)
    assert data("delete", "1") == {"id": "1", "deleted": 1} and b"secret 1" not in bytes_on_disk(url)
    forerun("delete", "1", code=3)
    forerun("delete", "5", code=4)
    assert [run["id"] for run in data("ls")] == list("9876543")


@pytest.fixture
def real_runs(tmp_path, monkeypatch):
    """Runs with logs that their code wrote."""
    with fr.testing.local() as local:
        for id in ("failed", "forked"):
            with suppress(fr.RunFailed):
                cli_flows.broken.options(id=id).run("paper")
        fr.get_run("forked").fork(id="fork").kill()
        cli_flows.listens.options(id="listening").start()
        cli_flows.naps.options(id="asleep").start()
        local.skip()
        local.access.open().query("VACUUM INTO ?", (str(tmp_path / "real.db"),))
    monkeypatch.setenv("FORERUN_STORE", f"sqlite:///{tmp_path}/real.db")
    monkeypatch.setattr(sys, "path", list(sys.path))


def test_retry_goes_past_a_refusal_and_leaves_cancelled_runs_alone(real_runs):
    assert "forerun retry failed" in forerun("show", "failed").stdout
    for dry_run in (["--dry-run"], []):
        assert len(data("ls", "--status", "failed")) == 2
        done = data("retry", "--workflow", "broken", *dry_run, code=4)
        assert (done["runs"], [each["id"] for each in done["refused"]]) == (["failed"], ["forked"])
    assert [run["status"] for run in data("ls", "--workflow", "broken")] == ["cancelled", "failed", "running"]
    assert "Nothing changed" in forerun("retry", "failed").stdout
    forerun("retry", "forked", code=4)
    assert "Forks" in forerun("show", "forked").stdout and "Forked from" in forerun("show", "fork").stdout
    assert data("retry", "forked", "--force")["status"] == "running"


def test_upgrade_takes_only_its_own_workflow_unless_told(real_runs):
    target = f"{cli_flows.__file__}:naps"
    forerun("upgrade", target, code=2)
    before = data("show", "asleep")["version"]
    for dry_run in (["--dry-run"], []):
        assert data("show", "asleep")["version"] == before
        assert data("upgrade", target, "--status", "waiting", *dry_run)["runs"] == ["asleep"]
    assert data("show", "asleep")["version"] != before
    (refusal,) = data("upgrade", target, "--workflow", "listens", code=4)["refused"]
    assert refusal["id"] == "listening" and "doesn't replay" in refusal["error"]


def test_encrypt_and_then_a_new_key(url, monkeypatch):
    old, new = secrets.token_hex(32), secrets.token_hex(32)
    assert "FORERUN_KEY" in forerun("encrypt", code=2).stderr
    for keys in (old, f"{new},{old}"):
        monkeypatch.setenv("FORERUN_KEY", keys)
        assert data("encrypt")["rewritten"] == 24 and b"secret" not in bytes_on_disk(url)
    monkeypatch.setenv("FORERUN_KEY", new)
    assert "secret 5" in forerun("show", "5").stdout and forerun("cancel", "5")
    monkeypatch.setenv("FORERUN_KEY", old)
    for words in (["ls"], ["show", "5"], ["cancel", "6"], ["delete", "1"], ["encrypt"], ["up"]):
        assert "the key is wrong" in forerun(*words, code=5).stderr


@pytest.mark.parametrize("seq", [0, 1])
def test_show_prints_what_it_can_of_a_damaged_run(url, connect, seq):
    store = connect(url)
    for word in ("first", "second"):
        store.perform([send("5", value=encode(word))])
    store.db.execute("UPDATE log SET data = substr(data, 1, 20) WHERE run_id = '5' AND seq = ?", (seq,))
    result = forerun("show", "5", code=5)
    assert "second" in result.stdout and '"team": "b"' in result.stdout
    assert f"entry {seq} of the log" in result.stderr
    assert data("show", "5", code=5)["damaged_entries"] == [seq]
