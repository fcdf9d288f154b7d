"""What makes a function a workflow."""

import inspect
import linecache
from collections.abc import Callable, Coroutine
from functools import lru_cache
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

from forerun.errors import DefinitionError
from forerun.storage.codec.classes import file_of, module_name
from forerun.workflows.code import snapshot, sources
from forerun.workflows.define.annotations import Parameters
from forerun.workflows.define.lint import check_deterministic
from forerun.workflows.define.steps import Step

Body = Callable[..., Coroutine[Any, Any, Any]]


# The latest definition under each reference, for drivers that run code where it was defined.
defined: WeakValueDictionary[str, Body] = WeakValueDictionary()
_defined_twice: set[str] = set()


class Definition:
    """The base of `Workflow`, by which this layer recognises one without importing the client."""

    fn: Body


def define(fn: Any) -> None:
    """Checks that a function can be a workflow, and registers it under its reference."""
    if not inspect.iscoroutinefunction(fn) or isinstance(fn, Step):
        raise DefinitionError(f"a workflow is an `async def` that returns, and {fn!r} is not")
    if not hasattr(fn, "__qualname__"):
        raise DefinitionError(f"a workflow is found by its name, and {fn!r} has none. Write an `async def`")
    check_deterministic(fn)
    snapshot.note_definition(fn, is_workflow=True)
    if defined.get(reference := snapshot.reference(fn), fn) is not fn:
        _defined_twice.add(reference)
    defined[reference] = fn


@lru_cache(maxsize=1024)
def parameters_of(fn: Body) -> Parameters:
    """The checker for a workflow's arguments, from a cache."""
    return Parameters(fn)


@lru_cache(maxsize=1024)
def references_of(fn: Body) -> tuple[str, ...]:
    """Every reference that this workflow's runs may have, the fullest first.

    A file in a package is `shop.billing` when it is imported, and `billing` when it is run as a script.
    """
    name, namespace = module_name(fn.__module__), sources.namespace_of(fn.__module__)
    names, path = [name], Path(file_of(namespace))
    if path.stem == name:
        for folder in path.absolute().parents:
            if not (folder / "__init__.py").exists():
                break
            name = f"{folder.name}.{name}"
        names.insert(0, name)
    elif path.stem != "__init__" and any("__main__" in line for line in linecache.getlines(str(path))):
        names.append(path.stem)
    return tuple(dict.fromkeys(f"{each}:{fn.__qualname__}" for each in names))


def under_decorators(found: Any, kind: type = Definition) -> Any:
    """The workflow, or other `kind`, that `functools.wraps` decorators wrap, or else the object itself."""
    if "__wrapped__" not in getattr(found, "__dict__", ()):
        return found
    inner = inspect.unwrap(found, stop=lambda each: isinstance(each, kind))
    return inner if isinstance(inner, kind) else found


def body_of(reference: str) -> Body:
    """Imports the workflow that a `module:qualname` reference names, and returns its function."""
    found = under_decorators(snapshot.resolve(reference))
    if isinstance(found, Definition):
        return found.fn
    # After `other_name = workflow(fn)`, the function's own name leads to the plain function.
    if reference in defined and reference not in _defined_twice:
        return defined[reference]
    raise DefinitionError(
        f"{reference} doesn't lead to one workflow. Put `@forerun.workflow` on its definition"
    )
