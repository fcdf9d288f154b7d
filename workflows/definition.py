"""What makes a function a workflow."""

import inspect
from collections.abc import Callable, Coroutine
from functools import lru_cache
from typing import Any
from weakref import WeakValueDictionary

from forerun.storage.errors import DefinitionError
from forerun.workflows import ordering, snapshot
from forerun.workflows.annotations import Parameters
from forerun.workflows.lint import check_deterministic

Body = Callable[..., Coroutine[Any, Any, Any]]


# The latest definition under each reference, for drivers that run code where it was defined.
defined: WeakValueDictionary[str, Body] = WeakValueDictionary()


class Definition:
    fn: Body


def define(fn: Any) -> None:
    if not inspect.iscoroutinefunction(fn):
        raise DefinitionError(f"a workflow is an `async def` that returns, and {fn!r} is not")
    if not hasattr(fn, "__qualname__"):
        raise DefinitionError(f"a workflow is found by its name, and {fn!r} has none. Write an `async def`")
    check_deterministic(fn)
    snapshot.note_definition(fn)
    defined[snapshot.reference(fn)] = fn
    ordering.install(inspect.unwrap(fn).__globals__)


@lru_cache(maxsize=1024)
def parameters_of(fn: Body) -> Parameters:
    return Parameters(fn)


def body_of(reference: str) -> Body:
    found = snapshot.resolve(reference)
    if not isinstance(found, Definition):
        raise DefinitionError(f"{reference} is not a workflow")
    return found.fn
