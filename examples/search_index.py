"""Builds a full-text index of a folder in parallel steps, and searches it.

    python examples/search_index.py [FOLDER] [QUERY]

Kill it halfway and run it again: it goes on where it was. Another query uses the finished index.
"""

import argparse
import asyncio
import hashlib
import json
import math
import os
import re
import sys
import sysconfig
import unicodedata
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import forerun as fr

FILES_A_STEP = 40
LARGEST_FILE = 16 << 20
LEFT_OUT = ("__pycache__", "site-packages", "node_modules")  # as are folders that start with a dot
WORD = re.compile(r"[\u3040-\u9fff]|[^\W_\u3040-\u9fff]+")  # Chinese and Japanese go by the character
COLOUR_CODE = re.compile(r"\x1b\[[\d;]*m")


@dataclass
class Shard:
    """The index of some of the files."""

    files: list[str] = field(default_factory=list)
    lengths: list[int] = field(default_factory=list)
    postings: dict[str, dict[int, int]] = field(default_factory=dict)  # word -> file's number -> count
    skipped: dict[str, str] = field(default_factory=dict)  # file -> why


# Asking for a CPU makes each call a Ray task, so they use every core. It only reads, so it is speculative.
@fr.step(num_cpus=1, speculative=True)
def index_files(folder: Path, names: list[str]) -> Shard:
    shard = Shard()
    for name in names:
        try:
            counts = Counter(words_in(read_text(folder / name)))
        except (OSError, ValueError) as error:
            shard.skipped[name] = getattr(error, "strerror", None) or str(error)
            continue
        for word, count in counts.items():
            shard.postings.setdefault(word, {})[len(shard.files)] = count
        shard.files.append(name)
        shard.lengths.append(counts.total())
    return shard


@fr.workflow
async def build_index(folder: Path, names: list[str]) -> list[Shard]:
    batches = [names[start : start + FILES_A_STEP] for start in range(0, len(names), FILES_A_STEP)]
    return await asyncio.gather(*(index_files(folder, batch) for batch in batches))


def read_text(path: Path) -> str:
    size = path.stat().st_size
    if not path.is_file():
        raise ValueError("a special file, a link to a folder, or a folder that can't be listed")
    if size > LARGEST_FILE:
        raise ValueError(f"larger than {LARGEST_FILE >> 20} MiB")
    data = path.read_bytes()
    try:
        text = data.decode(json.detect_encoding(data))  # UTF-8, -16 or -32, with or without a BOM
    except UnicodeDecodeError:
        raise ValueError("binary, or text that is not UTF-8 or UTF-16") from None
    if "\0" in text:
        raise ValueError("binary")
    return text


def words_in(text: str) -> list[str]:
    return WORD.findall(unicodedata.normalize("NFKC", COLOUR_CODE.sub("", text)).casefold())


def files_in(folder: Path) -> Iterator[str]:
    unlisted: list[OSError] = []
    for parent, folders, files in os.walk(folder, onerror=unlisted.append):
        folders[:] = [name for name in folders if not name.startswith(".") and name not in LEFT_OUT]
        links = [name for name in folders if os.path.islink(os.path.join(parent, name))]
        yield from (os.path.relpath(os.path.join(parent, name), folder) for name in files + links)
    yield from (os.path.relpath(error.filename, folder) for error in unlisted)  # to be named as skipped


def run_id_for(folder: Path, names: list[str]) -> str:
    """The same files and the same code make the same id, and starting an existing id returns that run."""
    digest = hashlib.sha256(Path(__file__).read_bytes() + bytes(folder))
    for name in names:
        path = folder / name
        stat = os.stat(path) if os.path.exists(path) else None
        digest.update(ascii((name, stat and (stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns))).encode())
    return f"index-{digest.hexdigest()[:16]}"


def index_of(folder: Path) -> list[Shard]:
    names = sorted(files_in(folder))
    run_id = run_id_for(folder, names)
    try:
        while (run := build_index.get(run_id)).status() in ("failed", "cancelled"):
            run_id += "+"  # that id would give the same ending for ever
        say(f"{'Using' if run.status() == 'completed' else 'Resuming'} {run_id}")
    except fr.NotFound:
        say(f"Indexing {len(names):,} files in {shown(str(folder))} as {run_id}")
        run = build_index.options(id=run_id).start(folder, names)
    steps, reported = math.ceil(len(names) / FILES_A_STEP), None
    while True:
        with suppress(TimeoutError):
            return run.result(timeout=0.3)
        if (done := sum(step.status == "completed" for step in run.steps())) != reported:
            say(f"{done} of {steps} steps done", end="\r" if sys.stderr.isatty() else "\n")
            reported = done


def search(index: list[Shard], query: str) -> list[tuple[float, str]]:
    """Ranks the files by BM25, best first."""
    total = sum(len(shard.files) for shard in index)
    average = sum(sum(shard.lengths) for shard in index) / max(total, 1)
    scores: dict[str, float] = {}
    for word in sorted(set(words_in(query))):
        hits = [(shard, *hit) for shard in index for hit in shard.postings.get(word, {}).items()]
        rarity = math.log(1 + (total - len(hits) + 0.5) / (len(hits) + 0.5))
        for shard, number, count in hits:
            damping = 1.2 * (0.25 + 0.75 * shard.lengths[number] / average)
            name = shard.files[number]
            scores[name] = scores.get(name, 0) + rarity * count * 2.2 / (count + damping)
    return sorted(((score, name) for name, score in scores.items()), key=lambda hit: (-hit[0], hit[1]))


def digest_of(index: list[Shard]) -> str:
    parts = [(shard.files, shard.postings) for shard in index]
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:16]


def shown(name: str) -> str:
    return name if name.isprintable() else ascii(name)


def say(text: str, end: str = "\n") -> None:
    print(text, end=end, file=sys.stderr, flush=True)


def main() -> None:
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    parser = argparse.ArgumentParser(description="Indexes a folder and searches it.")
    library = sysconfig.get_path("stdlib")
    parser.add_argument("folder", nargs="?", type=Path, default=library, help="default: Python's own library")
    parser.add_argument("query", nargs="?", default="cancel a task after a timeout")
    parser.add_argument("--skipped", action="store_true", help="name every skipped file, not only five")
    args = parser.parse_args()
    if not args.folder.is_dir():
        parser.error(f"{shown(str(args.folder))} is not a folder")

    index = index_of(args.folder.resolve())
    skipped = [item for shard in index for item in shard.skipped.items()]
    files = sum(len(shard.files) for shard in index)
    print(f"Indexed {files:,} files and skipped {len(skipped):,}. Digest: {digest_of(index)}")
    for name, why in skipped if args.skipped else skipped[:5]:
        print(f"  skipped {shown(name)}: {why}")
    if len(skipped) > 5 and not args.skipped:
        print(f"  and {len(skipped) - 5:,} more, which --skipped names")
    hits = search(index, args.query)
    print(f"\n{len(hits):,} files match {args.query!r}")
    for score, name in hits[:10]:
        print(f"{score:7.2f}  {shown(name)}")


if __name__ == "__main__":
    try:
        main()
    except KeyboardInterrupt:
        sys.exit("\nStopped. Run it again to go on.")
    except fr.ForerunError as error:
        sys.exit(f"error: {error}")
