"""Following workers' log files, with no Ray."""

import io
import os
import sys

from forerun.actors.cluster.private.worker_output import WorkerOutput


def test_whole_lines_of_old_and_new_files_are_shown_once(tmp_path, capsys):
    def write(name, text):
        with open(tmp_path / f"worker-{name}-01-{os.getpid()}.out", "a") as file:
            file.write(text)

    (tmp_path / "raylet.out").write_text("not a worker's\n")
    write("a", ':job_id:01\none\n{"__magic_token__": "__ray_tqdm_magic_token__", "x": 1}\ntw')
    os.utime(tmp_path, (0, 0))  # long settled, so it is listed only if it changes
    output = WorkerOutput(str(tmp_path))
    output.flush_early()
    assert capsys.readouterr().out == "one\n"
    write("a", "o\n")
    write("b", "three\nunfinished")
    output.flush_early()
    assert capsys.readouterr().out == "two\nthree\n"
    next(tmp_path.glob("worker-a-*")).unlink()
    output.close()
    assert capsys.readouterr().out == "unfinished"


def test_a_narrow_encoding_or_a_closed_stream_costs_no_other_line(tmp_path, monkeypatch):
    narrow, closed = io.TextIOWrapper(io.BytesIO(), "ascii"), io.StringIO()
    closed.close()
    monkeypatch.setattr(sys, "stdout", closed)
    monkeypatch.setattr(sys, "stderr", narrow)
    for name in "abcd":
        for kind in ("out", "err"):
            (tmp_path / f"worker-{name}-01-{os.getpid()}.{kind}").write_bytes("before\n✓\n".encode())
    WorkerOutput(str(tmp_path)).close()
    assert narrow.buffer.getvalue() == b"before\n\\u2713\n" * 4
