"""Gets a route's code to its actors, none of which may rely on the caller's `sys.path`."""

import io
import pickle
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, fields, is_dataclass
from enum import Enum
from functools import lru_cache, partial
from types import FunctionType, MethodType
from typing import Any

from forerun.client.pickling import by_value
from forerun.errors import DefinitionError
from forerun.routes.candidates import Candidate
from forerun.storage.codec.classes import module_name
from forerun.workflows.code import snapshot
from forerun.workflows.code.snapshot import Snapshot
from forerun.workflows.code.subsets import code_for


def code_of(candidate: Candidate[Any], classifier: Callable[..., Any] | None) -> Snapshot:
    """The source that the class and the classifier need. Editing any other leaves the actors as they are."""
    assert candidate.cls is not None
    if classifier is None:
        return code_for(candidate.cls)
    return code_for(candidate.cls, _stand_in(_inner(classifier).__module__))


def name_of(value: object, depth: int = 8) -> str:
    """Tells a snapshot's functions apart, by their place and the plain values that are bound to them.

    Unlike a pickle, it is the same in every process, so of any other object only the class counts.
    """
    if value is None or isinstance(value, str | bytes | int | float | Enum):
        return repr(value)
    if isinstance(value, type):
        return f"{module_name(value.__module__)}:{value.__qualname__}"
    names = [name_of(part, depth - 1) for part in _parts(value)] if depth else []
    return f"({','.join(sorted(names) if isinstance(value, set | frozenset | dict) else names)})"


def _parts(value: Any) -> list[object]:
    if isinstance(value, FunctionType):
        cells = []
        for cell in value.__closure__ or ():
            with suppress(ValueError):  # The variable may not be assigned yet.
                cells.append(cell.cell_contents)
        place = module_name(value.__module__), value.__code__.co_firstlineno
        return [place, value.__defaults__, value.__kwdefaults__, cells]
    if isinstance(value, partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, MethodType):
        return [value.__func__, value.__self__]
    if isinstance(value, list | tuple | set | frozenset | dict):
        return list(value.items() if isinstance(value, dict) else value)
    if is_dataclass(value):
        return [type(value), *(getattr(value, each.name, None) for each in fields(value))]
    state = getattr(value, "__dict__", {}) if callable(value) else {}
    # A wrapper's `__module__` is left out, since `__main__` has another name in actors.
    return [type(value), state | {"__module__": None}]


def for_candidate(fn: Callable[..., Any] | None) -> bytes:
    """A pickle whose classes are the candidate's own, so that `isinstance` holds there."""
    from ray import cloudpickle

    class Pickler(cloudpickle.CloudPickler):
        def reducer_override(self, obj: Any) -> Any:
            in_script = isinstance(obj, type | FunctionType) and obj.__module__ == "__main__"
            if in_script and "<" not in obj.__qualname__:
                return snapshot.resolve, (snapshot.reference(obj),)
            return super().reducer_override(obj)  # type: ignore[no-untyped-call]

    with by_value.lock:
        return _dump(Pickler, fn, "classify")


@dataclass(frozen=True)
class Portable:
    """A function that carries its own code, for the router, which serves every version and imports none."""

    data: bytes

    def __call__(self, *args: Any) -> Any:
        return _load(self.data)(*args)


def for_router(fn: Callable[..., Any]) -> Portable:
    try:
        hash(fn)
    except TypeError:  # A dataclass with `__call__`, for one, can't be a cache key.
        return _portable.__wrapped__(fn)
    return _portable(fn)


@lru_cache(maxsize=256)
def _portable(fn: Callable[..., Any]) -> Portable:
    from ray.cloudpickle import cloudpickle

    with by_value.users_code_by_value():
        return Portable(_dump(cloudpickle.Pickler, fn, "backoff"))


def _dump(pickler: Any, fn: object, what: str) -> bytes:
    file = io.BytesIO()
    try:
        pickler(file).dump(fn)
    except Exception as error:
        raise DefinitionError(
            f"a route's {what} function runs in an actor and must pickle: {error}"
        ) from None
    return file.getvalue()


_load = lru_cache(maxsize=256)(pickle.loads)


def _inner(fn: Callable[..., Any]) -> Callable[..., Any]:
    return fn.func if isinstance(fn, partial) else fn


@lru_cache(maxsize=256)
def _stand_in(module: str) -> type:
    """A snapshot is taken from a top-level definition, which a lambda is not."""
    return type("classify", (), {"__module__": module})
