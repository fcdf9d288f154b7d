"""Gives a step a copy of an agent's context, and logs what the step changes in it.

Tools commonly keep state in their context (`deps`, in Pydantic AI). A replay doesn't run them, so their
changes are part of the step's result. The workflow makes them in place, so its other references see them too.
"""

import copy
from collections import deque
from collections.abc import Awaitable, Callable, Collection, Iterator
from contextlib import suppress
from dataclasses import is_dataclass
from functools import cached_property, partial
from sys import stdlib_module_names
from types import NoneType, SimpleNamespace
from typing import Any, Literal, NamedTuple, TypeVar

from pydantic import BaseModel

from forerun.errors import DefinitionError, LimitExceeded, UnstorableValue
from forerun.integrations.closures import StepOptions, run_as_step
from forerun.storage.codec.values import decode, encode
from forerun.workflows.define.steps import require_step

T = TypeVar("T")
_Action = Literal["set", "delete", "add", "remove", "refill"]
_Edit = tuple[_Action, list[Any], Any]  # what to do, the keys that lead to the place, and the value
_SCALARS = frozenset((NoneType, bool, int, float, str, bytes))
_FLAGS = (bool, NoneType)
_NOT_STATE = ("__dict__", "__weakref__")


async def run_with_context(
    name: str, body: Callable[[Any], Awaitable[T]], context: Any, options: StepOptions, /, **identity: Any
) -> T:
    """Runs `body` as a step on a copy of the context, then makes its changes to the context itself."""
    if context is None:

        async def alone() -> list[Any]:
            return [await body(None), []]  # A list is quicker to store and to read than a tuple.

        only: T = (await run_as_step(name, alone, options, **identity))[0]
        return only
    make, shared = frozen(context)
    at_call = _survey(context, shared)

    async def call() -> tuple[T, list[_Edit]]:
        own = make()
        before = _survey(own, shared)
        result = await body(own)
        edits = list(_edits(before, []))
        for edit in edits:
            _check_storable(name, edit)
        return result, edits

    result, edits = await run_as_step(name, call, options, **identity)
    for edit in edits:
        if _collides(at_call, edit):
            raise DefinitionError(
                f"{name} changed {_place(edit)} while other code did too, so one change would be lost. "
                "Append to a list, give each call its own key, or have the agent call its tools one at a time"
            )
    for edit in edits:
        _apply(context, edit)
    return result


def frozen(value: T) -> tuple[Callable[[], T], Collection[Any] | None]:
    """A function that gives copies of the value as it is now, and the keys of the parts that they share.

    A context often holds a client beside plain data, and such a part is shared. None says that all of it is.
    """
    if whole := _copier(value):
        return whole, ()
    if not (isinstance(value, dict) or _is_record(value) or _is_plain_object(value)):
        return lambda: value, None
    copiers, shell = {key: _copier(part) for key, part in _parts(value).items()}, copy.copy(value)

    def make() -> T:
        made = copy.copy(shell)
        for key, copier in copiers.items():
            if copier:
                _assign(made, key, copier())
        return made

    return make, {key for key, copier in copiers.items() if copier is None}


def _copier(value: T) -> Callable[[], T] | None:
    if type(value) in _SCALARS:
        return lambda: value
    return None if (data := _encoded(value)) is None else partial(decode, data, importing=True)


def _encoded(value: Any) -> bytes | None:
    with suppress(UnstorableValue, LimitExceeded):
        return encode(value)
    return None


def _is_record(value: Any) -> bool:
    cls = type(value)
    return isinstance(value, BaseModel) or is_dataclass(cls) or hasattr(cls, "__attrs_attrs__")


def _is_plain_object(value: Any) -> bool:
    """Whether it is an ordinary class's bundle of state, and not itself a client, a queue or the like."""
    if type(value).__module__.partition(".")[0] in stdlib_module_names:
        return type(value) is SimpleNamespace
    is_resource = any(hasattr(type(value), name) for name in ("close", "aclose", "__enter__", "__aenter__"))
    return hasattr(value, "__dict__") and not is_resource and not isinstance(value, type | Collection)


def _parts(value: Any) -> dict[Any, Any]:
    if isinstance(value, dict):
        return value
    if isinstance(value, list | deque):
        return dict(enumerate(value))
    slots = (name for cls in type(value).__mro__ for name in vars(cls).get("__slots__", ()))
    parts = {name: getattr(value, name) for name in slots if name not in _NOT_STATE and hasattr(value, name)}
    return parts | {
        name: part
        for name, part in getattr(value, "__dict__", {}).items()
        if not isinstance(getattr(type(value), name, None), cached_property)
    }


def _part(owner: Any, key: Any) -> Any:
    """Raises LookupError or AttributeError if there is none, even in a `defaultdict`."""
    if isinstance(owner, dict) and key not in owner:
        raise KeyError(key)
    return owner[key] if isinstance(owner, dict | list | deque) else getattr(owner, key)


def _assign(owner: Any, key: Any, part: Any) -> None:
    if isinstance(owner, dict | list | deque):
        owner[key] = part
    else:
        object.__setattr__(owner, key, part)


class _Seen(NamedTuple):
    """An object, and what it held when it was surveyed."""

    value: Any
    # Its parts, a set's members, or else its encoding. None if it can't change or is shared.
    held: "dict[Any, _Seen] | frozenset[Any] | bytes | None"

    def is_still(self, value: Any) -> bool:
        """Whether this is the same object, and not one that was put in its place."""
        cls = type(value)
        return value is self.value or (cls in _SCALARS and cls is type(self.value) and value == self.value)


def _survey(context: Any, shared: Collection[Any] | None) -> _Seen:
    if shared is None:
        return _Seen(context, None)
    if not (shared or _is_plain_object(context)):
        return _see(context)
    parts = _parts(context).items()
    return _Seen(context, {key: _Seen(part, None) if key in shared else _see(part) for key, part in parts})


def _see(value: Any) -> _Seen:
    if type(value) in _SCALARS:
        return _Seen(value, None)
    if isinstance(value, set):
        return _Seen(value, frozenset(value))
    if isinstance(value, dict | list | deque) or _is_record(value):
        return _Seen(value, {key: _see(part) for key, part in _parts(value).items()})
    return _Seen(value, _encoded(value))


def _edits(seen: _Seen, path: list[Any]) -> Iterator[_Edit]:
    """What has changed within an object since it was surveyed."""
    value, held = seen
    if isinstance(held, bytes) and _encoded(value) != held:
        yield "set", path, value
    elif isinstance(held, frozenset):
        if removed := held - value:
            yield "remove", path, removed
        if added := value - held:
            yield "add", path, added
    elif isinstance(held, dict):
        parts, is_sequence = _parts(value), isinstance(value, list | deque)
        if _is_rearranged(value, held):
            yield "refill", path, value
            return
        yield from (("delete", [*path, key], None) for key in held if key not in parts)
        for key, part in parts.items():
            if key in held and held[key].is_still(part):
                if held[key].held is not None:
                    yield from _edits(held[key], [*path, key])
            elif not is_sequence:
                yield "set", [*path, key], part
        if is_sequence and len(parts) > len(held):
            yield "add", path, list(value)[len(held) :]


def _is_rearranged(value: Any, held: dict[Any, _Seen]) -> bool:
    """Whether a list has done more than grow, or a dict's keys have changed places."""
    if isinstance(value, list | deque):
        return len(value) < len(held) or not all(map(_Seen.is_still, held.values(), value))
    if not isinstance(value, dict):
        return False
    kept = [key for key in held if key in value]
    return list(value)[: len(kept)] != kept


def _check_storable(step: str, edit: _Edit) -> None:
    action, path, value = edit
    try:
        if action == "set" and not path:
            raise UnstorableValue(f"Put the {type(value).__name__} in a dataclass or a dict")
        encode(edit)
    except UnstorableValue as error:
        require_step(step).final = True  # Another attempt would only repeat the tool's effects.
        raise UnstorableValue(f"{step} changed {_place(edit)}, which a replay must repeat. {error}") from None


def _collides(seen: _Seen, edit: _Edit) -> bool:
    """Whether what the edit rests on has changed since the survey. Additions to one list or set combine."""
    action, path, value = edit
    for depth, key in enumerate(path, 1):
        if not isinstance(held := seen.held, dict):
            return True
        try:
            now = _part(seen.value, key)
        except (LookupError, AttributeError):
            return key in held or depth < len(path)
        if key not in held or not held[key].is_still(now):
            # Two equal numbers may each be a count that went up by one, but two equal flags agree.
            return not (action == "set" and depth == len(path) and value is now and type(now) in _FLAGS)
        seen = held[key]
    return action not in ("add", "remove") and any(_edits(seen, path))


def _apply(target: Any, edit: _Edit) -> None:
    action, path, value = edit
    for key in path[:-1] if action in ("set", "delete") else path:
        target = _part(target, key)
    if action == "set":
        _assign(target, path[-1], value)
    elif action == "delete" and isinstance(target, dict):
        target.pop(path[-1], None)
    elif action == "delete":
        object.__delattr__(target, path[-1])
    elif action == "remove":
        target -= value
    else:
        if action == "refill":
            target.clear()
        (target.extend if isinstance(target, list | deque) else target.update)(value)


def _place(edit: _Edit) -> str:
    return f"{'.'.join(map(str, edit[1]))!r} in the agent's context" if edit[1] else "the agent's context"
