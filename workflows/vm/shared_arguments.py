"""Spares encoding a large argument again, such as a long list that goes to each of 500 steps."""

from collections.abc import Callable
from typing import Any

from forerun.checks import VALUE_BYTES
from forerun.storage.codec import outlines
from forerun.storage.codec.inventory import Inventory
from forerun.storage.codec.outlines import Kind, Part

_REMEMBERED = 4  # Each may keep a value in memory that the code has dropped.


class _Seen:
    __slots__ = ("has_repeated", "inventory", "key", "part")

    def __init__(self, key: str) -> None:
        self.key, self.has_repeated = key, False
        self.inventory: Inventory | None = None
        self.part: Part | None = None


class SharedArguments:
    """One run's latest large arguments.

    An inventory costs about as much as an encoding, so a value gets one only once it has been encoded alike
    twice. One that is passed once, or that changes between calls, costs nothing more.
    """

    def __init__(self) -> None:
        self._seen: dict[int, _Seen] = {}  # by the argument's id, with the oldest first

    def encode(self, encode: Callable[[Any], bytes], args: list[Any], kwargs: dict[str, Any]) -> bytes:
        """What `encode` makes of `[args, kwargs]`, with a part for each large argument."""
        return self.set_apart(self._with_known(encode, args, kwargs) or encode([args, kwargs]), args, kwargs)

    def set_apart(self, data: bytes, args: list[Any], kwargs: dict[str, Any]) -> bytes:
        """Makes a part of each large argument in their encoding, and remembers those."""
        data = outlines.with_arguments_apart(data)
        if parts := outlines.parts_of(data):
            for place, start, _ in outlines.argument_spans(data):
                if (part := parts.get(start)) and part.kind is Kind.ENCODED:
                    self._note(kwargs[place] if isinstance(place, str) else args[place], part)
        return data

    def _with_known(
        self, encode: Callable[[Any], bytes], args: list[Any], kwargs: dict[str, Any]
    ) -> bytes | None:
        places: list[tuple[int | str, Any]] = [*enumerate(args), *kwargs.items()]
        if not (known := {place: part for place, value in places if (part := self._part_for(value))}):
            return None
        rest = encode(
            [
                [None if index in known else value for index, value in enumerate(args)],
                {name: None if name in known else value for name, value in kwargs.items()},
            ]
        )
        spans = outlines.argument_spans(rest)
        data = outlines.replaced(rest, ((start, stop, known[at]) for at, start, stop in spans if at in known))
        return data if outlines.whole_size(data) <= VALUE_BYTES else None  # The encoder has the refusal.

    def _part_for(self, value: Any) -> Part | None:
        # An inventory keeps its value alive, so no other object can have that id.
        if (seen := self._seen.get(id(value))) is None or seen.inventory is None:
            return None
        if seen.inventory.is_unchanged():
            return seen.part
        del self._seen[id(value)]
        return None

    def _note(self, value: Any, part: Part) -> None:
        seen = self._seen.pop(id(value), None)
        if seen is None or seen.key != part.blob.key:
            seen = _Seen(part.blob.key)
        elif not seen.has_repeated:
            seen.has_repeated, seen.inventory = True, Inventory.of(value)
            seen.part = part if seen.inventory else None
        self._seen[id(value)] = seen
        if len(self._seen) > _REMEMBERED:
            del self._seen[next(iter(self._seen))]
