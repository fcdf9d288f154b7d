"""Gets a route's code to its actors, none of which may rely on the caller's `sys.path`."""

import io
import pickle
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache, partial
from types import FunctionType
from typing import Any

from forerun.client import by_value
from forerun.routes.candidates import Candidate
from forerun.storage.classes import module_name
from forerun.storage.errors import DefinitionError
from forerun.workflows import snapshot
from forerun.workflows.snapshot import Snapshot
from forerun.workflows.subsets import code_for


def code_of(candidate: Candidate[Any], classifier: Callable[..., Any] | None) -> Snapshot:
    """The source that the class and the classifier need. Editing any other leaves the actors as they are."""
    assert candidate.cls is not None
    if classifier is None:
        return code_for(candidate.cls)
    return code_for(candidate.cls, _stand_in(_inner(classifier).__module__))


def name_of(fn: Callable[..., Any] | None) -> str:
    """Tells a snapshot's functions apart, lambdas too."""
    if fn is None:
        return ""
    fn = _inner(fn)
    return f"{module_name(fn.__module__)}:{getattr(getattr(fn, '__code__', None), 'co_firstlineno', 0)}"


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
    except TypeError:  # such as a dataclass with `__call__`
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
