"""Turns a folder of text files into a Parquet table of embeddings, and searches that by meaning.

    pip install pyarrow onnxruntime "tokenizers>=1" huggingface-hub
    python examples/embed_folder.py build docs docs.parquet
    python examples/embed_folder.py search docs.parquet "undo an order that went wrong"

If a build is killed or fails, the same command goes on with it. Either way, each passage gets one row.
"""

import argparse
import hashlib
import itertools
import math
import os
import re
import shutil
import sys
import uuid
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from embedding_model import CORES, MODEL, MODEL_FILES, VECTOR, WIDTH, Embedder, Model
from search_index import COLOUR_CODE, files_in, read_text, say, shown

import forerun as fr

PASSAGE = re.compile(r"\S.{0,499}(?!\S)|\S{500}")  # It ends with a whole word, unless there is only one.
PASSAGES = pa.schema({"file": pa.string(), "passage": pa.int32(), "text": pa.string()})

embedder = fr.route("embedder", {"minilm": fr.candidate(Embedder)}, speculative=True)


class BadFile(fr.FatalError):
    """Another try would go no better, so the file is left out."""


@dataclass
class Summary:
    files: int
    rows: int
    skipped: list[tuple[str, str]]  # each file with the reason


@fr.workflow
async def embed_folder(folder: Path, table: Path, model: Path, tolerate: float = math.inf) -> Summary:
    # Each file's rows go to a part of their own, so the run never holds more than a few files' vectors.
    parts = table.with_name(f".parts-{fr.uuid().hex}")
    names = await list_files(folder)

    async def embed_file(number: int) -> int:
        passages = await read_passages(folder, names[number])
        return await save_part(parts, number, await embedder.embed(model, passages))

    results = await fr.map(embed_file, range(len(names)), concurrency=4 * CORES, tolerate=tolerate)
    for result in results:
        if isinstance(result, Exception) and not isinstance(result, BadFile):
            raise result  # A full disk must not pass for a bad file.
    saved = {number: rows for number, rows in enumerate(results) if isinstance(rows, int)}
    await join_parts(parts, list(saved), table)
    await remove(parts)
    skipped = [result.args for result in results if isinstance(result, BadFile)]
    return Summary(len(saved), sum(saved.values()), skipped)


@fr.step(speculative=True)
def list_files(folder: Path) -> list[str]:
    return sorted(files_in(folder))


@fr.step(speculative=True)
def read_passages(folder: Path, name: str) -> pa.Table:
    try:
        words = COLOUR_CODE.sub("", read_text(folder / name)).split()
        texts = PASSAGE.findall(" ".join(words))
        return pa.table([[shown(name)] * len(texts), range(len(texts)), texts], schema=PASSAGES)
    except (OSError, ValueError) as error:
        raise BadFile(shown(name), getattr(error, "strerror", None) or str(error)) from None


@fr.step
def save_part(parts: Path, number: int, rows: pa.Table) -> int:
    write_table(parts / f"{number}.parquet", [rows])
    return rows.num_rows


@fr.step
def join_parts(parts: Path, numbers: list[int], table: Path) -> None:
    write_table(table, (pq.ParquetFile(parts / f"{number}.parquet").read() for number in numbers))


@fr.step
def remove(parts: Path) -> None:
    shutil.rmtree(parts, ignore_errors=True)


def write_table(path: Path, pieces: Iterable[pa.Table]) -> None:
    """Replaces the file as a whole. So a step that a crash repeats leaves the same rows, and no more."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".draft-{uuid.uuid4().hex}")
    try:
        with draft.open("wb") as file:
            with pq.ParquetWriter(file, PASSAGES.append(VECTOR), use_dictionary=["file"]) as writer:
                for piece in pieces:
                    writer.write_table(piece)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def build(folder: Path, table: Path, model: Path, tolerate: float) -> Summary:
    """Goes on with the last build that had these arguments, or starts another if that one is over."""
    job = hashlib.sha256(ascii((folder, table, model, tolerate)).encode()).hexdigest()[:12]
    ids = (f"embed-{job}-{number}" for number in itertools.count(1))
    try:
        while (run := embed_folder.get(run_id := next(ids))).status() in ("completed", "cancelled"):
            pass
    except fr.NotFound:
        run = embed_folder.options(id=run_id).start(folder, table, model, tolerate)
    else:
        run.retry()  # This does nothing unless the run has failed.
    say(f"Building. To see how far it is: forerun show {run.id}")
    return run.result()


def search(table: Path, model: Path, query: str, count: int = 5) -> list[dict]:
    """The rows that are nearest to the query, best first, each with its `score`."""
    rows = pq.ParquetFile(table).read()
    vectors = rows["vector"].combine_chunks().flatten().to_numpy().reshape(-1, WIDTH)
    scores = vectors @ Model(model).vector(query)
    best = np.argsort(-scores)[:count]
    return rows.drop_columns("vector").take(best).append_column("score", pa.array(scores[best])).to_pylist()


def download_model() -> Path:
    from huggingface_hub import snapshot_download

    return Path(snapshot_download(MODEL, allow_patterns=MODEL_FILES))


def main() -> None:
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    parser = argparse.ArgumentParser(description="Embeds the text files of a folder, and searches them.")
    commands = parser.add_subparsers(dest="command", required=True)
    building, searching = commands.add_parser("build"), commands.add_parser("search")
    building.add_argument("folder", type=Path)
    building.add_argument("--tolerate", type=int, default=math.inf, help="fail after so many bad files")
    for command in (building, searching):
        command.add_argument("table", type=Path)
        command.add_argument("--model", type=Path, help=f"a folder with {MODEL}. Default: download it")
    searching.add_argument("query")
    args = parser.parse_args()
    if args.command == "build" and not args.folder.is_dir():
        parser.error(f"{shown(str(args.folder))} is not a folder")
    if args.table.suffix != ".parquet" or args.table.is_dir():
        parser.error("the table must be a file whose name ends with .parquet")
    model = (args.model or download_model()).resolve()
    if not all((model / name).is_file() for name in MODEL_FILES):
        parser.error(f"the model's folder must have {' and '.join(MODEL_FILES)}")

    if args.command == "search":
        for row in search(args.table, model, args.query):
            print(f"{row['score']:.3f}  {row['file']}, passage {row['passage']}: {shown(row['text'][:160])}")
        return
    summary = build(args.folder.resolve(), args.table.resolve(), model, args.tolerate)
    print(f"Embedded {summary.rows:,} passages of {summary.files:,} files")
    for name, reason in summary.skipped:
        print(f"  skipped {name}: {reason}")


if __name__ == "__main__":
    try:
        main()
    except KeyboardInterrupt:
        sys.exit("\nStopped. Run it again to go on.")
    except (fr.ForerunError, OSError, pa.ArrowInvalid) as error:
        sys.exit(f"error: {error}")
