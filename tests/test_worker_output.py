"""Following workers' log files, with no Ray."""

import os

from forerun.actors.worker_output import WorkerOutput


def test_whole_lines_of_old_and_new_files_are_shown_once(tmp_path, capsys):
    def write(name, text):
        with open(tmp_path / f"worker-{name}-01-{os.getpid()}.out", "a") as file:
            file.write(text)

    (tmp_path / "raylet.out").write_text("not a worker's\n")
    write("a", ":job_id:01\none\ntw")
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
