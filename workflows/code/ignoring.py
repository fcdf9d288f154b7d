"""Git's rules for ignoring files. They also hold in a copy that is no checkout, such as in an image."""

import os
import subprocess
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path


class _Pattern:
    """One line of an ignore file. It raises `ValueError` if the line is malformed."""

    def __init__(self, folder: Path, line: str) -> None:
        from pathspec import GitIgnoreSpec

        self.ignores = not line.startswith("!")
        self._prefix = os.path.join(folder, "")
        glob = line.removeprefix("!")
        parts = glob.rstrip().strip("/").split("/")
        is_anchored = "/" in glob.rstrip().rstrip("/")
        self._depth = len(parts) if is_anchored and "**" not in parts else None
        self.is_catch_all = not parts[-1].strip("*")
        self._only_folders = glob.rstrip().endswith("/")
        self._whole, self._last = (GitIgnoreSpec.from_lines([each]) for each in (glob, f"/{parts[-1]}"))

    def matches(self, path: Path, is_folder: bool) -> bool:
        """Whether it names this very path. pathspec alone also matches all that is below such a path."""
        relative = str(path).removeprefix(self._prefix)
        return (
            str(path).startswith(self._prefix)
            and (is_folder or not self._only_folders)
            and self._depth in (None, relative.count("/") + 1)
            and self._whole.match_file(relative + "/" * self._only_folders)
            and self._last.match_file(path.name)
        )


@dataclass(frozen=True)
class IgnoreRules:
    """The ignore patterns that apply in one folder, in the order in which Git reads them."""

    patterns: tuple[_Pattern, ...] = ()

    @classmethod
    def above(cls, package: Path) -> "IgnoreRules":
        """The rules that reach into a package from the folders around it."""
        rules, folders = cls(), [package, *package.parents]
        if top := next((each for each in folders if os.path.exists(each / ".git")), None):
            folders = folders[: folders.index(top) + 1]
            for file in _personal_files(top):
                rules = rules._with(top, file)
        for folder in reversed(folders[1:]):
            rules = rules.within(folder)
        # A package may be ignored whole, as by a `*` in a build folder. That says nothing of its files.
        if rules.ignores(package, True):
            void = [each for each in rules.patterns if each.is_catch_all and each.matches(package, True)]
            return cls(tuple(each for each in rules.patterns if each not in void))
        return rules

    def within(self, folder: Path) -> "IgnoreRules":
        return self._with(folder, folder / ".gitignore")

    def ignores(self, path: Path, is_folder: bool) -> bool:
        """The last pattern that matches decides."""
        return next((each.ignores for each in self.patterns[::-1] if each.matches(path, is_folder)), False)

    def _with(self, folder: Path, file: Path) -> "IgnoreRules":
        if not os.path.isfile(file):
            return self
        patterns = list(self.patterns)
        for line in file.read_text("utf-8-sig", "surrogateescape").splitlines():
            if line.strip() and not line.startswith("#"):
                with suppress(ValueError):  # Git skips a malformed line too.
                    patterns.append(_Pattern(folder, line))
        return IgnoreRules(tuple(patterns))


def _personal_files(checkout: Path) -> list[Path]:
    """The user's own list of patterns, and that of this clone."""

    def ask_git(*words: str) -> str:
        try:
            return subprocess.run(
                ["git", "-C", checkout, *words], capture_output=True, text=True
            ).stdout.strip()
        except FileNotFoundError:
            return ""

    settings = os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config")
    return [
        checkout / (ask_git("config", "--path", "core.excludesFile") or f"{settings}/git/ignore"),
        checkout / (ask_git("rev-parse", "--git-path", "info/exclude") or ".git/info/exclude"),
    ]
