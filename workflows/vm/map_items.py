"""Tells a repair which item of a map a position is in, and whether that is the same item as before."""

from collections.abc import Iterable

from forerun.storage.model import events as ev


class MapItems:
    """A map that was under way where the log was cut has its old items, until one of its calls differs."""

    def __init__(self) -> None:
        self._maps: set[str] = set()
        self._resumed: set[str] = set()

    def load(self, stretch: Iterable[ev.Event], live_paths: Iterable[str]) -> None:
        self._maps.update(each.position for each in stretch if type(each) is ev.MapProgress)
        self._resumed.update(each for path in live_paths for each in self._around(path)[:1])

    def item_at(self, position: str) -> str:
        """The path of the innermost item, or an empty one outside maps."""
        around = self._around(position)
        return position[: position.index(".", len(around[-1]) + 1)] if around else ""

    def is_as_before(self, position: str) -> bool:
        return not self._resumed.isdisjoint(self._around(position))

    def differs_at(self, position: str) -> None:
        self._resumed.difference_update(self._around(position))

    def _around(self, position: str) -> list[str]:
        """The positions of the maps that this one is in, outermost first."""
        parts = position.split(".") if self._maps else []
        return [each for end in range(1, len(parts) - 1) if (each := ".".join(parts[:end])) in self._maps]
