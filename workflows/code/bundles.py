"""The files that travel with modules: a package's data, or all of an installed distribution."""

import csv
import os
import re
import stat
from collections.abc import Iterable, Iterator
from importlib.machinery import EXTENSION_SUFFIXES
from pathlib import Path
from typing import NamedTuple

from forerun.errors import DefinitionError, LimitExceeded
from forerun.workflows.code.ignoring import IgnoreRules

MAX_SNAPSHOT_BYTES = 64 * 2**20
MAX_FILES = 20_000
PLATFORM = EXTENSION_SUFFIXES[0]  # It names the Python, the processor and the operating system.

_COMPILED = re.compile(r"\.(so(\.\d+)*|dylib)$")
_LITTER = re.compile(r"__pycache__|node_modules|.*(\.pyc|\.env|\.egg-info|~|-wal|-shm|-journal)")
_PRIVATE_KEY = re.compile(rb"-----BEGIN [A-Z ]*PRIVATE KEY")
_USEFUL_METADATA = ("METADATA", "entry_points.txt")  # The rest differs from installer to installer.


class File(NamedTuple):
    """One file's content, as a snapshot stores it."""

    data: bytes
    executable: bool


class Bundle(NamedTuple):
    """Files that go into a snapshot together, whenever it includes one of their modules."""

    modules: list[str]  # It travels with any of these, and with any module below them.
    files: dict[str, File]  # The paths are relative to a folder on `sys.path`.
    platform: str  # where its compiled files work, or "" if it has none

    def serves(self, module: str) -> bool:
        return any(module == each or module.startswith(f"{each}.") for each in self.modules)

    def packages(self) -> set[str]:
        """The names of its folders, which `importlib.resources` would import."""
        folders = {path.rpartition("/")[0] for path in self.files}
        return {folder.replace("/", ".") for folder in folders if folder and "." not in folder}


def is_compiled(path: str) -> bool:
    """Whether the file is compiled code, which works on only one platform."""
    return _COMPILED.search(path) is not None


def of_package(name: str, folder: Path, with_source: bool = False) -> Bundle:
    """What lies in a package's folder. A link counts only if it leads to something else that does."""
    folder, prefix = folder.resolve(), name.replace(".", "/")
    found: dict[str, Path] = {}
    links: list[Path] = []
    rules = IgnoreRules.above(folder)
    if rules.ignores(folder, True) and not with_source:  # A rule names the package, as `secrets/` does.
        return Bundle([name], {}, "")
    for path in _walk(folder, rules):
        if path.is_symlink():
            links.append(path)
        elif with_source or path.suffix != ".py":
            found[f"{prefix}/{path.relative_to(folder)}"] = path
        _check_count(name, len(found) + len(links))
    below: dict[Path, list[Path]] = {}  # the files that a link to each place would lead to
    for path in found.values() if links else ():
        for place in (path, *path.parents[: len(path.parts) - len(folder.parts)]):
            below.setdefault(place, []).append(path)
    for link in links:
        target = Path(os.path.realpath(link))
        for path in below.get(target, ()):
            found[f"{prefix}/{link.relative_to(folder) / path.relative_to(target)}"] = path
        _check_count(name, len(found))
    return _read(name, [name], found)


def of_distribution(module: str, root: Path, path: str) -> Bundle:
    """All that was installed into `root` together with the module's file, which is at `path` in there."""
    for record in root.glob("*.dist-info/RECORD"):
        text = record.read_text("utf-8", "surrogateescape")
        if path in text and path in (listed := [row[0] for row in csv.reader(text.splitlines()) if row]):
            found = {each: root / each for each in listed if _is_part_of_the_code(each)}
            _check_count(module, len(found))
            return _read(record.parent.stem, _outermost_modules(found), found)
    # Some installers, such as Debian's, keep no list of files.
    parts = path.split("/")
    for depth in range(1, len(parts)):
        if depth == len(parts) - 1 or root.joinpath(*parts[:depth], "__init__.py").exists():
            return of_package(".".join(parts[:depth]), root.joinpath(*parts[:depth]), with_source=True)
    return _read(module, [module], {path: root / path})


def _walk(folder: Path, rules: IgnoreRules) -> Iterator[Path]:
    rules = rules.within(folder)
    try:
        entries = list(folder.iterdir())
    except PermissionError:
        return  # The program can't read from it either.
    for path in entries:
        if _is_hidden_or_litter(path.name) or rules.ignores(path, path.is_dir()):
            continue
        if path.is_symlink() or not path.is_dir():
            yield path
        elif not os.path.exists(path / "pyvenv.cfg"):
            yield from _walk(path, rules)


def _is_hidden_or_litter(name: str) -> bool:
    return name.startswith(".") or _LITTER.fullmatch(name) is not None


def _is_part_of_the_code(path: str) -> bool:
    top, *rest = parts = path.split("/")
    if top.endswith(".dist-info"):
        return "/".join(rest) in _USEFUL_METADATA
    if not top or ".." in parts or path.endswith(".pth"):
        return False
    # Wheels for macOS keep the libraries of their extensions in a hidden folder.
    return is_compiled(path) or not any(map(_is_hidden_or_litter, parts))


def _outermost_modules(paths: Iterable[str]) -> list[str]:
    """A namespace package is not among them, since other distributions may have parts of it."""
    names = {
        path.partition(".")[0].removesuffix("/__init__").replace("/", ".")
        for path in paths
        if path.endswith(".py") or is_compiled(path)
    }
    return sorted(
        name
        for name in names
        if not any(name.rsplit(".", up)[0] in names for up in range(1, name.count(".") + 1))
    )


def _read(what: str, modules: list[str], paths: dict[str, Path]) -> Bundle:
    statuses = {name: status for name, path in sorted(paths.items()) if (status := _status(path))}
    check_size(what, {name: status.st_size for name, status in statuses.items()})
    files = {}
    for name, status in statuses.items():
        try:
            name.encode()
            data = paths[name].read_bytes()
        except (PermissionError, FileNotFoundError):
            continue
        except (OSError, UnicodeError) as error:
            raise DefinitionError(f"{str(paths[name])!r} can't go into a code snapshot: {error}") from None
        if name.endswith(".py") or is_compiled(name) or not _is_private(data):
            files[name] = File(data, bool(status.st_mode & stat.S_IXUSR))
    return Bundle(modules, files, PLATFORM if any(map(is_compiled, files)) else "")


def _status(path: Path) -> os.stat_result | None:
    """None for anything but a regular file, and for a SQLite database that is in use."""
    # Closing such a database's file would drop the locks that this process has on it.
    if not os.path.isfile(path) or os.path.exists(f"{path}-shm"):
        return None
    return path.stat()


def _is_private(data: bytes) -> bool:
    is_store = data.startswith(b"SQLite format 3\0") and b"forerun_meta" in data
    return is_store or _PRIVATE_KEY.search(data) is not None


_REMEDY = "List what runs don't need in a .gitignore file, or move it out of the package."


def check_size(what: str, sizes: dict[str, int]) -> None:
    """Refuses files that are too large for a snapshot, and names the largest."""
    if sum(sizes.values()) > MAX_SNAPSHOT_BYTES:
        largest = sorted(sizes, key=sizes.__getitem__, reverse=True)[:3]
        named = ", ".join(f"{name} ({sizes[name] / 2**20:.1f} MiB)" for name in largest)
        raise LimitExceeded(
            f"The code and data of {what} are over the 64 MiB limit of a code snapshot. "
            f"The largest files are {named}. {_REMEDY}"
        )


def _check_count(what: str, count: int) -> None:
    if count > MAX_FILES:
        raise LimitExceeded(f"{what} has over {MAX_FILES:,} files, the limit of a code snapshot. {_REMEDY}")
