"""The command line without Ray, on a copy of a store that the testing kit filled."""

import json
import shlex
import shutil
import subprocess
import sys
from contextlib import suppress
from datetime import date, datetime
from decimal import Decimal
from pathlib import Path

import cli_flows as flows
import click
import pytest
from click.testing import CliRunner

import forerun as fr
from forerun.actors.cluster.settings import Settings
from forerun.cli import common, hints, layout, main, reading, running, terminal
from forerun.cli.arguments import read_arguments
from forerun.cli.follow import Follower
from forerun.storage.codec.json_schema import faults
from forerun.storage.log.store import open_store
from forerun.storage.model import events as ev
from forerun.views import reports
from forerun.views.timeline import Timeline
from forerun.workflows.define.annotations import adapter

FLOWS = flows.__file__
ODD_ID = "-it's $(an) id"


@pytest.fixture(scope="module")
def filled(tmp_path_factory):
    path = tmp_path_factory.mktemp("cli") / "filled.db"
    with fr.testing.local() as local:
        flows.twice.options(id="done", attributes={"team": "a"}).run(2)
        for id, message in (("failed", "paper"), (flows.ESCAPES, flows.ESCAPES)):
            with suppress(fr.RunFailed):
                flows.broken.options(id=id, attributes={message: message}).run(message)
        flows.asks.options(id=ODD_ID).start(flows.ESCAPES)
        flows.listens.options(id="hooked").start()
        flows.naps.options(id="asleep").start()
        local.skip()
        local.access.open().query("VACUUM INTO ?", (str(path),))
    return path


@pytest.fixture(autouse=True)
def store(filled, tmp_path, monkeypatch):
    fr.shutdown()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / ".forerun").mkdir()
    return shutil.copy(filled, tmp_path / ".forerun" / "forerun.db")


def forerun(*words, code=0, input=None):
    result = CliRunner().invoke(main, words, input, catch_exceptions=False, color=True, prog_name="forerun")
    assert result.exit_code == code, result.output
    return result


def data(*words, **options):
    return json.loads(forerun(words[0], "--json", *words[1:], **options).stdout)


def last_event(run_id):
    return data("history", "--", run_id)["events"][-1]


def suggested(text, name):
    (found,) = [row for row in text.splitlines() if row.strip().startswith(f"forerun {name} ")]
    return shlex.split(found)[1:]


def test_ls_filters_and_pages():
    assert [run["id"] for run in data("ls", "--status", "waiting")] == ["asleep", "hooked"]
    assert [run["id"] for run in data("ls", "--attribute", "team=a", "--workflow", "twice")] == ["done"]
    assert [run["id"] for run in data("ls", "-n", "1", "--before", "asleep")] == ["hooked"]
    page = forerun("ls", "-n", "1")
    assert click.unstyle(page.stdout).splitlines()[1].split()[:3] == ["asleep", "naps", "waiting"]
    assert "--before asleep" in page.stderr


def test_the_suggested_commands_work_as_printed(store):
    url = f"sqlite:///{store}"
    for run_id, name, event in (
        (ODD_ID, "answer", "Answered"),
        ("hooked", "send", "Message"),
        ("asleep", "wake", "WakeRequested"),
    ):
        shown = forerun("show", "--store", url, "--", run_id).stdout
        assert "none is running" in shown
        assert url in (words := suggested(shown, name))
        assert "No engine is running" in forerun(*words).stderr
        assert last_event(run_id)["type"] == event


def test_show_gives_the_tries_and_the_traceback():
    shown = forerun("show", "failed").stdout
    assert "try 1: OSError: paper" in shown
    assert "raise OSError(message)" in shown


def test_show_gives_a_route_trace(store):
    view = reports.detail(open_store(f"sqlite:///{store}"), "done")
    trace = [
        {"candidate": "a", "outcome": "skipped", "until": None},
        {"candidate": "b", "outcome": "failed", "tries": 2, "duration": 1, "kind": "quota", "error": "402"},
        {"candidate": "c", "outcome": "served", "tries": 1, "duration": 0.25},
    ]
    at = view["created_at"]
    view["timeline"] = Timeline([ev.StepCompleted(at, "1", "llm", b"", 1, at, b"\x01", trace)]).spans()
    assert [row.strip() for row in layout.detail(view, hints.Hints(None), False).splitlines()[-3:]] == [
        "a: skipped",
        "b: failed after 2 tries in 1.0 s (quota): 402",
        "c: served after 1 try in 250 ms",
    ]


@pytest.mark.parametrize("options", [(), ("--json",)])
def test_users_text_reaches_no_terminal(options):
    for words in (
        ["ls"],
        ["inbox"],
        *([name, id] for name in ("show", "history") for id in (flows.ESCAPES, ODD_ID)),
    ):
        output = forerun(words[0], *options, "--", *words[1:]).output
        for colour in (31, 32, 33, 36, 0):
            output = output.replace(f"\x1b[{colour}m", "")
        assert "title" in output
        assert not terminal.UNSAFE.search(output.replace("\n", ""))


def test_a_shell_reads_back_any_quoted_word():
    words = [flows.ESCAPES, ODD_ID, "é\n"]
    script = "printf '%s|' " + " ".join(map(hints.quote, words))
    assert subprocess.check_output(["bash", "-c", script]).decode() == "|".join([*words, ""])


@pytest.mark.parametrize("url", ["postgresql://me:s3cret@db/x", "postgresql://db/x?password=s3cret"])
def test_a_suggested_command_has_no_password(url):
    assert hints.Hints(url).command("up") == "forerun up --store STORE_URL"


@pytest.mark.parametrize("kind", [bool, list[int], tuple[int, str], flows.Size, flows.Parcel | None])
def test_a_sample_fits_its_schema(kind):
    schema = adapter(kind).json_schema()
    assert faults(json.dumps(schema).encode(), hints.sample(schema)) == ()


def test_an_exported_history_replays():
    exported = forerun("history", "done", "--json").stdout
    fr.testing.replay(flows.twice, exported)
    with pytest.raises(fr.Divergence):
        fr.testing.replay(flows.mended, exported)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
def test_json_is_read_as_windows_saves_it(encoding):
    saved = '{\r\n"to": "Zürich",\r\n"grams": 5}\r\n'.encode(encoding)
    Path("my answer.json").write_bytes(saved)
    (wait,) = data("inbox")
    forerun("answer", "--", ODD_ID, wait["id"], "@my answer.json")
    assert last_event(ODD_ID)["value"] == {"to": "Zürich", "grams": 5}
    forerun("send", "asleep", "parcel", "-", input=saved)
    assert last_event("asleep")["value"] == {"to": "Zürich", "grams": 5}


def test_a_repeated_key_is_stored_once():
    for number in ("-5", "6"):
        forerun("send", "--token", "door", number, "--key", "k")
    assert last_event("hooked")["value"] == -5


@pytest.mark.parametrize(
    ("words", "code", "cause"),
    [
        (["show", "nobody"], 3, "no run 'nobody'"),
        (["show"], 2, "Missing argument"),
        (["show", "\udcff"], 2, "id"),
        (["ls", "--status", "done"], 2, "--status"),
        (["ls", "--store", "runs.db"], 2, "sqlite:///"),
        (["ls", "--store", f"sqlite:///{FLOWS}"], 5, "no SQLite file"),
        (["send", "hooked", "it's due", "yes"], 2, "not JSON"),
        (["send", "hooked", "it's due", '"yes"'], 2, "doesn't fit"),
        (["send", "hooked", "x", "NaN"], 2, "NaN"),
        (["send", "hooked", "x", '{"a": 1, "a": 2}'], 2, "twice"),
        (["send", "hooked", "x", "@gone.json"], 2, "gone.json can't be read"),
        (["send", "hooked", "1"], 2, "RUN NAME JSON"),
        (["send", "--token", "window", "1"], 3, "token"),
        (["send", "done", "x", "1"], 4, "has ended"),
        (["answer", "hooked", "nothing", "1"], 4, "no suspension"),
        (["run", "gone.py:x"], 2, "no file gone.py"),
        (["run", f"{FLOWS}:thrice"], 2, "It has twice, family"),
        (["run", f"{FLOWS}:twice"], 2, "missing a required argument"),
        (["run", f"{FLOWS}:twice", "two"], 2, "wrong argument 'n'"),
        (["run", f"{FLOWS}:echo", "--detatch"], 2, "--detach"),
        (["run", f"{FLOWS}:echo", '{"a": 1,}'], 2, "JSON"),
        (["run", f"{FLOWS}:twice", "3", "--id", "done", "--detach"], 4, "other arguments"),
        (["run", f"{FLOWS}:echo", '{"a": 1, "a": 2}'], 2, "twice"),
        (["run", f"{FLOWS}:echo", "[1e999]"], 2, "too large"),
        (["run", f"{FLOWS}:echo", "-"], 2, "it is empty"),
        (["run", f"{FLOWS}:echo", "[1, // one"], 2, "at '// one'"),
        (["run", "flows/shop:x"], 2, "FILE.py:NAME"),
        (["ls", "--attribute", "team=b", "--attribute", "team=a"], 2, "twice"),
        (["schedules", "--store", "sqlite:///typo.db"], 3, "no store"),
        (["up", "--pool-size", "0"], 2, "pool_size"),
        (["up", "--lease", "10"], 2, "30d"),
        (["up", "--runtime-env", "[]"], 2, "JSON object"),
        (["fork", "--failed"], 2, "--workflow"),
        (["upgrade", "asleep", f"{FLOWS}:listens"], 4, "doesn't replay"),
        (["schedules", "pause", "nightly"], 3, "nightly"),
        (["prune", "--older-than", "30"], 2, "30d"),
    ],
)
def test_an_error_is_one_line_and_changes_nothing(words, code, cause):
    before = data("ls")
    result = forerun(*words, code=code)
    (message,) = result.stderr.splitlines()
    assert (result.stdout, message[:7]) == ("", "error: ")
    assert cause in message
    assert data("ls") == before


def test_a_file_that_fails_to_import_is_named_with_its_line():
    Path("half_done.py").write_text("\n1 / 0\n")
    assert "half_done.py:2: ZeroDivisionError" in forerun("run", "half_done.py:x", code=2).stderr


def test_a_file_that_cannot_be_imported_this_way_gets_advice():
    Path("sets_up.py").write_text("import forerun\nforerun.init('sqlite:///own.db')\n")
    assert "Move `fr.init`" in forerun("run", "sets_up.py:x", code=2).stderr
    Path("shop").mkdir()
    Path("shop/__init__.py").touch()
    Path("shop/in_package.py").write_text("from . import prices\n")
    assert "package.module:NAME" in forerun("run", "shop/in_package.py:x", code=2).stderr


def test_no_number_is_misread():
    @fr.workflow
    async def bill(total: Decimal | None = None, lines: list[Decimal] = (), due: datetime | None = None): ...

    long = "12345678901234567890.12"
    for word in ("19.90", long, long[:-3]):
        assert str(read_arguments(bill, [word]).args[0]) == word
    assert read_arguments(bill, [f'lines=[0.1, "{long}"]']).kwargs["lines"] == [Decimal("0.1"), Decimal(long)]
    Path("lines.json").write_text(f"[{long}]")
    for word, cause in (
        (f"lines=[{long}]", "digits"),
        ("lines=@lines.json", "digits"),
        (f"lines=[1e-{'9' * 30}]", "exponent"),
        ("due=20240201", "date"),
    ):
        with pytest.raises(fr.ForerunError, match=cause):
            read_arguments(bill, [word])


def test_up_passes_its_settings_to_init(monkeypatch):
    made = []

    def init(*args, **options):
        made.append(fr.init(*args, **options).settings)
        fr.shutdown()
        raise KeyboardInterrupt

    monkeypatch.setattr(common, "init", init)
    words = (
        "--pool-size 3 --log-actors 2 --idle-after 2m --stuck-after 7s --lease 0.5s --add-nodes-after never"
    )
    forerun("up", *words.split(), "--runtime-env", '{"env_vars": {"A": "b"}}', code=130)
    forerun("up", code=130)
    assert made == [Settings(3, 120, 7, 0.5, 2, {"env_vars": {"A": "b"}}, None), Settings()]


def test_the_command_that_goes_on_keeps_the_cluster():
    advice = running._how_to_go_on(
        common.Invocation(None, False), fr.get_run("asleep"), ["a.py:b", "1"], "auto"
    )
    assert "forerun run a.py:b 1 --id asleep --address auto" in advice


def test_arguments_are_read_by_their_annotations():
    def read(workflow, *words):
        return read_arguments(workflow, words).arguments

    Path("parcel.json").write_text('{"to": "x", "grams": 1}', "utf-16")
    assert read(flows.typed, "@007", "-7", "1", ".5", "day=2024-02-01", "size=small", "a=@parcel.json") == {
        "text": "@007",
        "n": -7,
        "rest": (1.0, 0.5),
        "day": date(2024, 2, 1),
        "size": flows.Size.SMALL,
        "more": {"a": flows.Parcel("x", 1)},
    }
    assert read(flows.optional, "a=b.txt", "123") == {"path": Path("a=b.txt"), "label": "123"}
    assert read(flows.optional, "null", "[draft] @a") == {"path": None, "label": "[draft] @a"}
    assert [read(flows.echo, word)["value"] for word in ("1", "one", "[1]")] == [1, "one", [1]]


def test_a_detached_run_is_stored_without_an_engine():
    result = forerun("run", f"{FLOWS}:twice", "-4", "--detach", "--attribute", "team=b")
    run = data("show", result.stdout.strip())
    assert (run["arguments"]["args"], run["attributes"], run["engine"]) == ([-4], {"team": "b"}, None)


def test_cancel_and_kill():
    forerun("cancel", "asleep")
    assert data("show", "asleep")["cancelling"]
    assert data("kill", "asleep")["status"] == "cancelled"
    assert "Nothing changed" in forerun("kill", "done").stdout


def test_fork_and_upgrade():
    assert forerun("fork", "failed", "--id", "again").stdout == "again\n"
    names = [each["name"] for each in data("show", "again")["timeline"]]
    assert names[:2] == ["double", "jam"] and "forked from failed" in names
    assert [run["workflow"] for run in data("fork", "--failed", "--workflow", f"{FLOWS}:broken")] == [
        "broken"
    ]
    assert data("upgrade", "asleep", f"{FLOWS}:naps")["version"] != "local"


def test_schedules():
    assert data("schedules") == []
    fr.init(start_engine=False)
    flows.twice.cron("0 3 * * *", id="nightly", tz="Europe/Paris").start(1)
    fr.shutdown()
    assert "T03:00:00+0" in forerun("schedules").stdout
    assert data("schedules", "pause", "nightly")["paused"]
    assert not data("schedules", "resume", "nightly")["paused"]
    forerun("schedules", "delete", "nightly")
    assert data("schedules") == []


def test_prune():
    assert data("prune", "--older-than", "1d")["runs"] == 0
    assert data("prune", "--older-than", "0s", "--dry-run")["runs"] == 1  # the others end in skipped time
    assert data("ls", "done")
    forerun("prune", "--older-than", "0s")
    assert not data("ls", "done")


def test_following_prints_changes(store, monkeypatch):
    url, victims = f"sqlite:///{store}", ["asleep", "hooked"]

    def pause(seconds):
        if not victims:
            raise KeyboardInterrupt
        fr.init(url, start_engine=False)
        fr.get_run(victims.pop()).kill()
        fr.shutdown()

    monkeypatch.setattr(reading, "time", type("Clock", (), {"sleep": pause}))
    assert "Killed" in forerun("show", "hooked", "--follow", code=6).stdout
    rows = forerun("ls", "asleep", "--follow", "--json", code=130).stdout.splitlines()
    assert [json.loads(row)["status"] for row in rows] == ["waiting", "cancelled"]


def test_a_follower_keeps_no_dropped_timer():
    with common.Invocation(None, False).reading() as store:
        follower = Follower(store, "asleep")
        follower.new_events()
    assert [span["name"] for span in follower._timeline.spans()] == ["sleep"]


def test_only_a_run_creates_a_store(tmp_path, monkeypatch):
    shutil.rmtree(".forerun")
    assert data("ls") == data("inbox") == data("schedules") == []
    for words in (["show", "x"], ["history", "x"], ["kill", "x"], ["ls", "--store", "sqlite:///typo.db"]):
        assert "no store" in forerun(*words, code=3).stderr
    monkeypatch.setenv("FORERUN_STORE", "sqlite:///typo.db")
    assert "no store" in forerun("ls", code=3).stderr
    assert list(tmp_path.iterdir()) == []


def test_reading_imports_nothing_heavy():
    code = """if True:
        import sys
        from forerun.cli import main
        for words in ("ls", "inbox", "schedules", "show failed", "show hooked", "history done --json"):
            assert not main(words.split(), standalone_mode=False)
        sys.exit(" ".join({"ray", "pydantic", "jsonschema", "cli_flows", "fastapi"} & set(sys.modules)) or 0)
    """
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "6 runs: 2 waiting, 1 suspended, 1 completed, 2 failed.\n")


def test_ls_counts_every_matching_run_and_not_only_the_page():
    assert "6 runs: 2 waiting, 1 suspended, 1 completed, 2 failed." in forerun("ls", "-n", "1").stderr
    assert forerun("ls", "--count", "--workflow", "broken").stdout == "2 runs: 2 failed.\n"
    assert json.loads(forerun("ls", "--count", "--json", "--since", "1h").stdout)["failed"] == 2
    for empty in (["--until", "1h"], ["--until", "2001-02-03T04:05Z"], ["--version", "other"]):
        assert forerun("ls", *empty).stderr == "No runs.\n"
    for command in ("ls", "cancel"):
        assert "a time is" in forerun(command, "--since", "noon", code=2).stderr
