"""Refuses, at definition, a workflow that plainly calls what can't be made repeatable, such as `secrets`."""

import ast
import inspect
import linecache
import os
import secrets
import sys
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import suppress
from types import ModuleType
from typing import Any

from forerun.errors import DefinitionError
from forerun.workflows.code.parsing import parse
from forerun.workflows.define.steps import step

_CLOCKS = "process_time", "thread_time", "clock_gettime"
_IN_A_STEP = "call it in a step"


def _advising(owner: object, names: list[str], advice: str) -> dict[int, str]:
    """It goes by identity, since a built-in's hash changes while `swaps.py` has replaced it."""
    return {id(getattr(owner, name)): advice for name in names if hasattr(owner, name)}


_REFUSED = {
    **_advising(time, [*_CLOCKS, *(f"{clock}_ns" for clock in _CLOCKS)], "use time.monotonic()"),
    **_advising(time, ["sleep"], "use await asyncio.sleep(seconds)"),
    **_advising(secrets, [name for name in secrets.__all__ if name != "compare_digest"], _IN_A_STEP),
    **_advising(os, ["urandom", "getrandom"], _IN_A_STEP),
    **_advising(uuid, ["uuid1", "uuid6", "uuid7"], f"use uuid4(), or {_IN_A_STEP}"),
}

_Function = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda
_Comprehension = ast.ListComp | ast.SetComp | ast.DictComp | ast.GeneratorExp
_Names = dict[str, object]


def check_deterministic(fn: Callable[..., Any]) -> None:
    """Looks at the function's own body only. Replay catches what this can't see."""
    fn = inspect.unwrap(fn)
    try:
        text = _source_of(fn)
        # Dedenting would fail on a multi-line string, so an indented definition gets a block to sit in.
        indented = text[:1].isspace()
        tree = parse("if True:\n" * indented + text)
    except (AttributeError, OSError, TypeError, SyntaxError):
        return
    definition = next((node for node in ast.walk(tree) if isinstance(node, _Function)), None)
    if definition is None or getattr(definition, "name", "<lambda>") != fn.__code__.co_name:
        return
    offset = fn.__code__.co_firstlineno - 1 - indented
    faults = [
        f"{fn.__code__.co_filename}:{call.lineno + offset}: {ast.unparse(call.func)}(): {advice}"
        for call, advice in _faults(definition, _visible_names(fn))
    ]
    if faults:
        raise DefinitionError(
            f"Workflow {fn.__qualname__} must do the same on every replay, and these calls don't.\n  "
            + "\n  ".join(faults)
        )


def _source_of(fn: Any) -> str:
    """`inspect.getsource` would search every imported module, for each workflow of a snapshot anew."""
    linecache.checkcache(file := fn.__code__.co_filename)
    lines = linecache.getlines(file, fn.__globals__)
    return "".join(inspect.getblock(lines[fn.__code__.co_firstlineno - 1 :]))


def _visible_names(fn: Any) -> _Names:
    names = {**fn.__globals__, **dict.fromkeys(fn.__code__.co_freevars)}
    for name, cell in zip(fn.__code__.co_freevars, fn.__closure__ or (), strict=True):
        with suppress(ValueError):  # The variable isn't assigned yet.
            names[name] = cell.cell_contents
    return names


def _faults(scope: ast.AST, outer: _Names) -> Iterator[tuple[ast.Call, str]]:
    nodes = list(_own_nodes(scope))
    names = _with_locals(scope, nodes, outer)
    steps = {body for node in nodes for body in _step_bodies(node, names)}
    for node in nodes:
        if isinstance(node, _Function | _Comprehension | ast.ClassDef):
            yield from () if node in steps else _faults(node, names)
        elif isinstance(node, ast.Call) and (advice := _REFUSED.get(id(_value(node.func, names)))):
            yield node, advice


def _step_bodies(node: ast.AST, names: _Names) -> list[ast.AST]:
    """The functions that this node makes into steps, which may do what they like."""

    def is_step(maker: ast.expr) -> bool:
        return _value(maker.func if isinstance(maker, ast.Call) else maker, names) is step

    if isinstance(node, ast.Call) and is_step(node.func):
        return [*node.args]
    return [node] if any(map(is_step, getattr(node, "decorator_list", ()))) else []


def _own_nodes(scope: ast.AST) -> Iterator[ast.AST]:
    """What runs in this scope, in source order. Nested scopes are listed and not entered."""
    body = getattr(scope, "body", None) or list(ast.iter_child_nodes(scope))
    pending = body[::-1] if isinstance(body, list) else [body]
    while pending:
        yield (node := pending.pop())
        if not isinstance(node, _Function | _Comprehension | ast.ClassDef):
            pending.extend(reversed(list(ast.iter_child_nodes(node))))


def _with_locals(scope: ast.AST, nodes: list[ast.AST], outer: _Names) -> _Names:
    """A local has a known value only if all that binds it is one import or one plain alias."""
    parameters = list(ast.walk(scope.args)) if isinstance(scope, _Function) else []
    bound = [node.arg for node in parameters if isinstance(node, ast.arg)]
    bound += filter(None, map(_name_bound_by, nodes))
    names = {**outer, **dict.fromkeys(bound)}
    for node in nodes:
        names.update({name: value for name, value in _aliases(node, names) if bound.count(name) <= 1})
    return names


def _name_bound_by(node: ast.AST) -> str | None:
    match node:
        case ast.Name(id=name, ctx=ast.Store()):
            return name
        case ast.alias(name=name, asname=alias):
            return alias or name.partition(".")[0]
        case ast.MatchMapping(rest=rest):
            return rest
    return getattr(node, "name", None)  # Definitions, `except … as` and capture patterns.


def _aliases(node: ast.AST, names: _Names) -> Iterator[tuple[str, object]]:
    match node:
        case ast.Import(names=aliases):
            for alias in aliases:
                module = alias.name if alias.asname else alias.name.partition(".")[0]
                yield alias.asname or module, sys.modules.get(module)
        case ast.ImportFrom(module=str(module), names=aliases, level=0):
            for alias in aliases:
                yield alias.asname or alias.name, _member(sys.modules.get(module), alias.name)
        case ast.Assign(targets=[ast.Name(id=name)], value=value):
            yield name, _value(value, names)


def _value(node: ast.expr, names: _Names) -> object:
    match node:
        case ast.Name(id=name):
            return names.get(name)
        case ast.Attribute(value=owner, attr=attribute):
            return _member(_value(owner, names), attribute)
    return None


def _member(owner: object, name: str) -> object:
    """Never runs the user's code, as a property or a lazy module would."""
    return vars(owner).get(name) if type(owner) is ModuleType else None
