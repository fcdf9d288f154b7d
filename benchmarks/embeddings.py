"""The job of examples/embed_folder.py on Forerun, on plain Ray tasks and on Ray Data.

The method:

- The input is `--files` Python files of the standard library, evenly spaced by name among those of at most
  `--largest` bytes, and one binary file that each system must skip.
- All three read, split, embed and write with the example's own functions, one file at a time, with one thread
  for each call of the model, on all cores. Each ends with one Parquet file, and all must have the same rows.
- Forerun runs the example as it is, with its defaults on SQLite: it logs every table, and writes each file's
  rows to disk. The other two keep nothing. They read and embed a file in one task, and the program writes
  what the tasks return. Their workers keep the model loaded, as Forerun's candidate does.
- Each measurement has a new process and a new Ray. An untimed job on the first eight files loads the model.
  The time runs from submitting the job until the table is on disk.
- The systems take turns for `--rounds` rounds. The figure is the median, and the target for Forerun's is at
  most 1.1 times that of the faster other.
"""

import argparse
import hashlib
import os
import shutil
import sys
import sysconfig
import tempfile
import time
from collections.abc import Callable
from functools import cache
from pathlib import Path
from statistics import median

from processes import run_to_end
from timing import check

EXAMPLES = Path(__file__).resolve().parent.parent / "examples"
sys.path.append(str(EXAMPLES))

import embed_folder as example  # noqa: E402
import embedding_model  # noqa: E402
import pyarrow as pa  # noqa: E402
import pyarrow.parquet as pq  # noqa: E402

TARGET = 1.1
WARM_UP_FILES = 8
embedder = cache(embedding_model.Embedder)


def embed_file(folder: Path, model: Path, name: str) -> pa.Table:
    try:
        return embedder().embed(model, example.read_passages.fn(folder, name))
    except example.BadFile:
        return example.PASSAGES.append(embedding_model.VECTOR).empty_table()


def on_forerun(folder: Path, table: Path, model: Path) -> None:
    example.embed_folder.run(folder, table, model)


def on_ray_tasks(folder: Path, table: Path, model: Path) -> None:
    import ray

    task = ray.remote(embed_file)
    refs = [task.remote(folder, model, name) for name in example.list_files.fn(folder)]
    example.write_table(table, map(ray.get, refs))


def on_ray_data(folder: Path, table: Path, model: Path) -> None:
    import ray.data

    def embed_files(batch: pa.Table) -> pa.Table:
        return pa.concat_tables(embed_file(folder, model, name) for name in batch["item"].to_pylist())

    ray.data.DataContext.get_current().enable_progress_bars = False
    names = ray.data.from_items(example.list_files.fn(folder))
    rows = names.map_batches(embed_files, batch_size=None, batch_format="pyarrow")
    example.write_table(table, rows.iter_batches(batch_size=None, batch_format="pyarrow"))


SYSTEMS: dict[str, Callable[[Path, Path, Path], None]] = {
    "Forerun": on_forerun,
    "Ray tasks": on_ray_tasks,
    "Ray Data": on_ray_data,
}


def measure(system: str, inputs: Path, model: Path) -> None:
    """Runs in a process of its own, and leaves the table and the seconds in the current folder."""
    from forerun.actors.cluster.private import private_ray

    private_ray.start(dashboard=False)
    table = Path("table.parquet").resolve()
    SYSTEMS[system](inputs / "warm-up", table, model)
    began = time.perf_counter()
    SYSTEMS[system](inputs / "all", table, model)
    Path("seconds").write_text(str(time.perf_counter() - began))


def copy_inputs(inputs: Path, count: int, largest: int) -> None:
    library = Path(sysconfig.get_path("stdlib"))
    paths = [library / name for name in sorted(example.files_in(library)) if name.endswith(".py")]
    paths = [path for path in paths if path.stat().st_size <= largest]
    chosen = [paths[number * len(paths) // count] for number in range(count)]
    for name, some in (("all", chosen), ("warm-up", chosen[:WARM_UP_FILES])):
        (folder := inputs / name).mkdir()
        (folder / "binary").write_bytes(bytes(range(256)))
        for number, path in enumerate(some):
            shutil.copy(path, folder / f"{number:06}-{path.name}")


def contents(table: Path) -> tuple[int, str]:
    rows = pq.read_table(table).sort_by([("file", "ascending"), ("passage", "ascending")])
    return rows.num_rows, hashlib.sha256(ascii(rows.to_pydict()).encode()).hexdigest()


def compare(inputs: Path, model: Path, rounds: int) -> bool:
    seconds: dict[str, list[float]] = {system: [] for system in SYSTEMS}
    # Workers import this file by its name. A function of `__main__` would be copied, without its cache.
    environment = {**os.environ, "PYTHONPATH": str(Path(__file__).resolve().parent)}
    code = "import sys, embeddings as e; e.measure(sys.argv[1], *map(e.Path, sys.argv[2:]))"
    expected = None
    for system in list(SYSTEMS) * rounds:
        folder = Path(tempfile.mkdtemp(dir=inputs))
        command = [sys.executable, "-c", code, system, inputs, model]
        if fault := run_to_end(command, 3600, cwd=folder, env=environment):
            sys.exit(f"{system}: {fault}")
        found = contents(folder / "table.parquet")
        check(found, expected := expected or found)
        seconds[system].append(float((folder / "seconds").read_text()))
        print(f"{system}: {found[0]:,} rows in {seconds[system][-1]:.2f} s", flush=True)
    medians = {system: median(samples) for system, samples in seconds.items()}
    print("Medians:", ", ".join(f"{system} {each:.2f} s" for system, each in medians.items()))
    ratio = medians.pop("Forerun") / min(medians.values())
    verdict = "met" if ratio <= TARGET else "MISSED"
    print(f"Forerun over the faster other: {ratio:.3f}, target <= {TARGET}: {verdict}")
    return ratio <= TARGET


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", type=Path, help="a folder with the model. Default: download it")
    parser.add_argument("--files", type=int, default=50)
    parser.add_argument("--largest", type=int, default=20_000)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    model = (args.model or example.download_model()).resolve()
    with tempfile.TemporaryDirectory() as inputs:
        copy_inputs(Path(inputs), args.files, args.largest)
        sys.exit(not compare(Path(inputs), model, args.rounds))


if __name__ == "__main__":
    main()
