"""Puts a code version's files on this node's disk, in a folder that the processes of one user share.

Each process keeps a shared lock on its version's folder until it ends. Whoever unpacks next removes the
folders that nobody has locked, so the disk holds little more than the versions that are in use.
"""

import fcntl
import os
import shutil
import stat
import tempfile
from collections.abc import Mapping
from pathlib import Path

from forerun.errors import EngineError, StoreError
from forerun.workflows.code.bundles import File


def unpack_files(version: str, files: Mapping[str, File]) -> Path:
    """Returns the folder with this version's files, and writes them if no process has yet."""
    root = Path(tempfile.gettempdir(), f"forerun-code-{os.getuid()}")
    try:
        turn = _open_private(root)
        try:
            fcntl.flock(turn, fcntl.LOCK_EX)
            _remove_unused(root)
            # A folder is locked only once it is whole, so one that a crash left half written is gone by now.
            if not (folder := root / version).exists():
                _write(folder, files)
            fcntl.flock(os.open(folder, os.O_RDONLY), fcntl.LOCK_SH)
        finally:
            os.close(turn)
    except OSError as error:
        raise EngineError(f"The files of code version {version} can't be put in {root}: {error}") from None
    return folder


def _open_private(folder: Path) -> int:
    folder.mkdir(mode=0o700, exist_ok=True)
    status = folder.lstat()
    if not stat.S_ISDIR(status.st_mode) or status.st_uid != os.getuid() or status.st_mode & 0o077:
        raise PermissionError("it is not a private folder of this user. Remove it, or set TMPDIR")
    return os.open(folder, os.O_RDONLY)


def _remove_unused(root: Path) -> None:
    for folder in filter(Path.is_dir, root.iterdir()):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            continue
        finally:
            os.close(descriptor)
        shutil.rmtree(folder)


def _write(folder: Path, files: Mapping[str, File]) -> None:
    folder.mkdir()
    for name, file in files.items():
        if name.startswith("/") or ".." in name.split("/"):
            raise StoreError(f"A stored code snapshot is corrupt: it has a file named {name!r}")
        path = folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(file.data)
        path.chmod(0o500 if file.executable else 0o400)
