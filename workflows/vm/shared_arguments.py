"""Spares encoding a large argument again, such as a long list that goes to each of 500 steps.

Its last encoding serves if none of the workflow's code has run since, as between the calls of one `gather`.
Otherwise it serves if the value's inventory shows no change. An inventory costs about as much as an encoding,
so a value gets one only once it has been encoded alike twice.
"""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from forerun.checks import VALUE_BYTES
from forerun.storage.codec import outlines
from forerun.storage.codec.inventory import Inventory
from forerun.storage.codec.outlines import Blob, Kind, Part, argument_spans
from forerun.workflows.define.steps import Step
from forerun.workflows.vm.loop import Loop

_REMEMBERED = 4  # Each may keep a value in memory that the code has dropped.
_STEP_CALL = Step.__call__.__code__


@dataclass(slots=True)
class _Seen:
    key: str  # of its blob, which the run's open calls and recent blobs keep in use
    streak: int = 0  # the last one in which the value was known to be as that blob has it
    has_repeated: bool = False
    inventory: Inventory | None = None


class SharedArguments:
    """One run's latest large arguments. A streak is a series of calls with no other code between them."""

    def __init__(self) -> None:
        self._seen: dict[int, _Seen] = {}  # by the argument's id, with the oldest first
        self._streak = 0
        self._follower: object = None  # the task whose call would continue the streak

    def begin_call(self, loop: Loop, step: Step[Any, Any]) -> None:
        """A task whose coroutine is the step's call runs no other code, before it opens or until it waits."""
        task = asyncio.current_task(loop)
        is_bare = task and getattr(task.get_coro(), "cr_code", None) is _STEP_CALL and not step.queue_key
        if not (is_bare and task is self._follower):
            self._streak += 1
        self._follower = getattr(loop.ready[0].callback, "__self__", None) if is_bare and loop.ready else None

    def encode(self, encode: Callable[[Any], bytes], args: list[Any], kwargs: dict[str, Any]) -> bytes:
        """What `encode` makes of `[args, kwargs]`, with a part for each large argument."""
        places: list[tuple[int | str, Any]] = [*enumerate(args), *kwargs.items()]
        if known := {place: part for place, value in places if (part := self._part_for(value))}:
            rest = encode(
                [
                    [None if index in known else value for index, value in enumerate(args)],
                    {name: None if name in known else value for name, value in kwargs.items()},
                ]
            )
            gaps = [(start, stop, known[at]) for at, start, stop in argument_spans(rest) if at in known]
            data = outlines.replaced(rest, gaps)
            if outlines.whole_size(data) <= VALUE_BYTES:  # Otherwise the encoder has the refusal.
                return self.set_apart(data, args, kwargs)
        return self.set_apart(encode([args, kwargs]), args, kwargs)

    def set_apart(self, data: bytes, args: list[Any], kwargs: dict[str, Any]) -> bytes:
        """Makes a part of each large argument in their encoding, and remembers those."""
        data = outlines.with_arguments_apart(data)
        if parts := outlines.parts_of(data):
            for place, start, _ in argument_spans(data):
                if (part := parts.get(start)) and part.kind is Kind.ENCODED:
                    self._note(kwargs[place] if isinstance(place, str) else args[place], part.blob.key)
        return data

    def _part_for(self, value: Any) -> Part | None:
        # No other object can have taken that id: a streak makes none, and an inventory keeps its value alive.
        if not (seen := self._seen.get(id(value))) or not (blob := Blob.in_use(seen.key, is_text=False)):
            return None
        if seen.streak == self._streak or (seen.inventory and seen.inventory.is_unchanged()):
            return outlines.argument_part(blob)
        if seen.inventory:
            del self._seen[id(value)]
        return None

    def _note(self, value: Any, key: str) -> None:
        seen = self._seen.pop(id(value), None)
        if seen is None or seen.key != key:
            seen = _Seen(key)
        elif seen.streak != self._streak and not seen.has_repeated:
            seen.has_repeated, seen.inventory = True, Inventory.of(value)
        seen.streak, self._seen[id(value)] = self._streak, seen
        if len(self._seen) > _REMEMBERED:
            del self._seen[next(iter(self._seen))]
