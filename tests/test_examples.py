import fcntl
import importlib
import os
import re
import signal
import subprocess
import sys
import unicodedata
from contextlib import contextmanager
from pathlib import Path

import pytest

import forerun as fr

EXAMPLES = Path(__file__).parent.parent / "examples"


@pytest.fixture
def example(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    return importlib.import_module


@pytest.fixture
def indexer(example):
    return example("search_index")


@pytest.fixture
def saga(example):
    return example("order_saga")


def found(indexer, index, query):
    return [name for _, name in indexer.search(index, query)]


def test_files_are_read_well_or_named(indexer, local, tmp_path):
    texts = {
        f"{code}.txt": "Café\r\nau lait".encode(code) for code in ("utf-8", "utf-8-sig", "utf-16", "utf-32")
    }
    texts["mac.txt"] = unicodedata.normalize("NFD", "CAFÉ\rau lait").encode()
    texts[os.fsdecode(b"odd \xff\n\x1b.txt")] = "café".encode()
    others = {"empty": b"", "latin.txt": "café".encode("cp1252"), "binary": b"caf\0\0\1\2"}
    for name, content in (texts | others).items():
        (tmp_path / name).write_bytes(content)
    (tmp_path / "dangling").symlink_to("nowhere")
    (tmp_path / "loop").symlink_to(tmp_path)
    os.mkfifo(tmp_path / "pipe")
    index = indexer.index_of(tmp_path)
    assert sorted(found(indexer, index, "café")) == sorted(texts)
    assert set(index[0].skipped) == {"latin.txt", "binary", "dangling", "loop", "pipe"}


def test_words(indexer):
    assert indexer.words_in("\x1b[32mRead_Me\x1b[0m, 東京2020") == ["read", "me", "東", "京", "2020"]


def test_rare_words_and_short_files_rank_first(indexer, local, tmp_path):
    assert found(indexer, indexer.index_of(tmp_path), "owl") == []
    for name, text in {"long": "the owl " + "tree " * 50, "short": "the owl", "common": "the the"}.items():
        (tmp_path / name).write_text(text)
    assert found(indexer, indexer.index_of(tmp_path), "the owl") == ["short", "long", "common"]


def test_a_killed_index_is_built_again(indexer, local, tmp_path):
    (tmp_path / "a.txt").write_text("cat")
    never = fr.Queue("one an hour", rate=(1, 3600))
    indexer.build_index.options(queue=never).run(tmp_path, [])
    run_id = indexer.run_id_for(tmp_path, ["a.txt"])
    indexer.build_index.options(id=run_id, queue=never).start(tmp_path, ["a.txt"]).kill()
    assert fr.get_run(run_id).status() == "cancelled"
    assert found(indexer, indexer.index_of(tmp_path), "cat") == ["a.txt"]


def test_a_changed_folder_gets_a_new_index(indexer, local, tmp_path):
    (file := tmp_path / "a.txt").write_text("cat")
    indexer.index_of(tmp_path)
    assert (found(indexer, indexer.index_of(tmp_path), "cat"), len(fr.list_runs())) == (["a.txt"], 1)
    before = file.stat()
    while file.stat().st_ctime_ns == before.st_ctime_ns:  # the same size and the same date
        file.write_text("dog")
        os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert found(indexer, indexer.index_of(tmp_path), "dog") == ["a.txt"]
    file.rename(tmp_path / "b.txt")
    assert found(indexer, indexer.index_of(tmp_path), "dog") == ["b.txt"]


@contextmanager
def unopenable(path):
    """Whoever opens the file meanwhile has to wait."""
    handler = signal.signal(signal.SIGIO, lambda *_: None)
    try:
        with open(path, "rb") as file:
            fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_WRLCK)
            yield
    finally:
        signal.signal(signal.SIGIO, handler)


@pytest.mark.skipif(sys.platform != "linux", reason="holds a step back with a file lease")
def test_it_resumes_after_sigkill_with_the_same_index(indexer, tmp_path):
    (folder := tmp_path / "texts").mkdir()
    for n in range(4 * indexer.FILES_A_STEP):
        (folder / f"{n:03}.txt").write_text(f"word{n} common{n % 7}")
    command = [sys.executable, EXAMPLES / "search_index.py", folder, "word7"]

    def completed():
        fr.init(f"sqlite:///{tmp_path}/.forerun/forerun.db", start_engine=False)
        try:
            (run,) = fr.list_runs()
            return {step.id: step.ended_at for step in run.steps() if step.status == "completed"}
        finally:
            fr.shutdown()

    fr.shutdown()
    with (
        unopenable(max(folder.iterdir())),
        subprocess.Popen(command, cwd=tmp_path, stderr=subprocess.PIPE, text=True) as first,
    ):
        next(line for line in first.stderr if re.match("[123] of 4", line))
        first.send_signal(signal.SIGKILL)
    before = completed()
    assert 0 < len(before) < 4
    second = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
    assert second.stderr.startswith("Resuming")
    assert before.items() < completed().items()
    with fr.testing.local():
        unbroken = indexer.digest_of(indexer.index_of(folder))
    assert re.findall(r"Digest: (\w+)", second.stdout) == [unbroken]
    assert second.stdout.endswith("  007.txt\n")


UNDONE = ["reserve", "charge", "refund", "release"]


def steps(run):
    return [step.name for step in run.steps()]


def test_a_small_order_needs_no_approval(saga, local):
    assert saga.place_order.run(saga.Order("1", "reed", 300)) == "shipped"


@pytest.mark.parametrize(
    ("approved", "result", "done"),
    [
        (True, "shipped", ["reserve", "charge", "ship"]),
        (False, "refused by finance", UNDONE),
        (None, "expired", UNDONE),
    ],
)
def test_a_large_order_waits_for_a_decision(saga, local, approved, result, done):
    run = saga.place_order.start(saga.Order("1", "piano", 420_000))
    wait = run.next_suspension()
    if approved is not None:
        local.skip(86_400)
        run.answer(wait.id, saga.Decision(approved, "finance"))
    assert (run.result(), steps(run)) == (result, done)


def test_a_cancelled_order_is_undone(saga, local):
    run = saga.place_order.start(saga.Order("1", "piano", 420_000))
    run.next_suspension()
    run.cancel()
    with pytest.raises(fr.RunCancelled):
        run.result()
    assert steps(run) == UNDONE


def test_an_order_that_cannot_ship_is_undone(saga):
    def no_lorry(order):
        raise fr.FatalError("no lorry")

    with fr.testing.local(mocks={saga.ship: no_lorry}):
        run = saga.place_order.start(saga.Order("1", "reed", 300))
        with pytest.raises(fr.RunFailed, match="no lorry"):
            run.result()
        assert steps(run) == ["reserve", "charge", "ship", "refund", "release"]
