"""examples/embed_folder.py, with the real model from the folder that FORERUN_TEST_MODEL names."""

import importlib
import os
import signal
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import pyarrow.parquet as pq
import pytest
import ray

import forerun as fr

EXAMPLES = Path(__file__).parent.parent / "examples"
TEXTS = {
    "cat.txt": "A kitten purrs on the sofa and chases a ball of wool.",
    "tax.txt": "The yearly income declaration is due in April.",
    "deep/sea.txt": "Whales and dolphins swim across the ocean.",
}


@pytest.fixture
def model():
    if not (folder := os.environ.get("FORERUN_TEST_MODEL")):
        give_up = pytest.fail if os.environ.get("FORERUN_TEST_ALL") == "1" else pytest.skip
        give_up("FORERUN_TEST_MODEL names no folder with Xenova/all-MiniLM-L6-v2: see .ci/run")
    return Path(folder).resolve()


@pytest.fixture
def example(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    return importlib.import_module("embed_folder")


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "texts" / "deep").mkdir(parents=True)
    for name, text in TEXTS.items():
        (tmp_path / "texts" / name).write_text(text)
    return tmp_path / "texts"


def rows_of(table):
    return [(row["file"], row["passage"], row["text"]) for row in pq.read_table(table).to_pylist()]


def test_passages_keep_every_character_and_fit_the_model(example, tmp_path):
    (tmp_path / "a").write_text("\x1b[32m" + (text := "one two\r\n" * 200 + "東" * 1234 + " end"))
    passages = example.read_passages.fn(tmp_path, "a")["text"].to_pylist()
    assert "".join(passages).replace(" ", "") == "".join(text.split())
    assert (max(map(len, passages)), passages[0][-4:]) == (500, " one")


def test_it_finds_by_meaning_and_names_bad_files(example, model, local, folder, tmp_path):
    (folder / "empty").touch()
    (folder / "binary").write_bytes(b"\x89PNG\0\xff")
    (folder / "dangling").symlink_to("nowhere")
    (folder / os.fsdecode(b"odd \xff")).write_text("Bread rises in a warm oven.", "utf-16")
    summary = example.build(folder, table := tmp_path / "t.parquet", model, 2)
    assert (summary.files, summary.rows, [name for name, _ in summary.skipped]) == (
        5,
        4,
        ["binary", "dangling"],
    )
    found = [example.search(table, model, query)[0]["file"] for query in ("marine mammals", "baking")]
    assert found == ["deep/sea.txt", "'odd \\udcff'"]
    assert sorted(path.name for path in tmp_path.iterdir()) == ["t.parquet", "texts"]

    (folder / "cat.txt").unlink()
    assert example.build(folder, table, model, 2).rows == len(rows_of(table)) == 3


def test_an_outage_is_no_bad_file(example, model, local, folder, tmp_path):
    (out := tmp_path / "out").touch()
    with pytest.raises(fr.RunFailed, match="Not a directory"):
        example.build(folder, out / "t.parquet", model, 99)
    out.unlink()
    assert example.build(folder, out / "t.parquet", model, 99) == example.Summary(3, 3, [])
    (run,) = fr.list_runs()
    assert sum(step.name == "embedder.embed" for step in run.steps()) == 3


@pytest.fixture
def on_the_shared_ray(shared_ray, tmp_path):
    """The environment of commands whose engine outlives them, which saves starting a Ray for each."""
    yield {**os.environ, "RAY_ADDRESS": ray.get_runtime_context().gcs_address}
    fr.init(f"sqlite:///{tmp_path}/.forerun/forerun.db", start_engine=False).stop()
    fr.shutdown()


def test_every_row_is_there_once_after_sigkill_and_a_retry(model, on_the_shared_ray, tmp_path):
    """The command that is killed has a private Ray, so its engine dies with it."""
    (folder := tmp_path / "texts").mkdir()
    texts = {f"{number:03}.txt": f"note {number} " + "word " * 90 for number in range(80)}
    for name, text in texts.items():
        (folder / name).write_text(text)
    for name in ("002.txt", "070.txt"):
        (folder / name).write_bytes(b"\x89PNG\0\xff")
    command = [sys.executable, EXAMPLES / "embed_folder.py", "build", folder, "t.parquet", "--model", model]
    command += ["--tolerate", "1"]

    def completed():
        fr.init(f"sqlite:///{tmp_path}/.forerun/forerun.db", start_engine=False)
        try:
            (run,) = fr.list_runs()
            steps = {(step.id, step.ended_at) for step in run.steps() if step.status == "completed"}
            return run.status(), steps
        finally:
            fr.shutdown()

    fr.shutdown()
    with subprocess.Popen(command, cwd=tmp_path) as first:
        while len(list(tmp_path.glob(".parts-*/*.parquet"))) < 10 and first.poll() is None:
            time.sleep(0.005)
        first.send_signal(signal.SIGKILL)
    status, before_kill = completed()
    assert (status, bool(before_kill)) == ("running", True)

    again = partial(
        subprocess.run, command, cwd=tmp_path, env=on_the_shared_ray, capture_output=True, text=True
    )
    second = again()
    assert (second.returncode, "BadFile" in second.stderr) == (1, True), second.stderr
    status, before_retry = completed()
    assert status == "failed"

    (folder / "070.txt").write_text(texts["070.txt"])
    third = again(check=True)
    assert third.stdout.startswith("Embedded 79 passages of 79 files\n  skipped 002.txt")
    assert before_kill < before_retry < completed()[1]
    del texts["002.txt"]
    assert rows_of(tmp_path / "t.parquet") == [(name, 0, text.strip()) for name, text in texts.items()]
