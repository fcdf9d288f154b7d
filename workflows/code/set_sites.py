"""Makes the sets that a workflow's own code builds iterate repeatably, as `sets.py` does for stored ones.

Python has no hook for building or iterating a set. So when a snapshot's module is compiled, the expressions
in its `async def`s that do either are wrapped in a call of `sets.stable`, which changes nothing outside a
workflow. Plain functions are left alone, since compilers such as Numba read their bytecode.
"""

import ast
from collections.abc import Iterator

STABLE = "__forerun_stable__"  # the module's name for `sets.stable`

_ITERATORS = frozenset({"list", "tuple", "iter", "enumerate", "zip", "map", "filter", "sorted", "min", "max"})


def wrap_set_sites(module: ast.Module) -> ast.Module:
    """Rewrites the module in place, and returns it."""
    for node in list(_nodes_of_async_code(module)):
        for field, value in ast.iter_fields(node):
            if isinstance(value, list):
                value[:] = [_wrapped(each) if _is_site(node, field, each) else each for each in value]
            elif _is_site(node, field, value):
                setattr(node, field, _wrapped(value))
    return module


def _nodes_of_async_code(module: ast.Module) -> Iterator[ast.AST]:
    """It doesn't recurse, since a long chain of `elif` or `+` is as deep as it is long."""
    pending: list[tuple[ast.AST, bool]] = [(module, False)]
    while pending:
        node, inside = pending.pop()
        if isinstance(node, ast.AsyncFunctionDef):
            pending += ((statement, True) for statement in node.body)
            continue
        if inside := inside and not (isinstance(node, ast.FunctionDef) and node.decorator_list):
            yield node
        pending += ((child, inside) for child in ast.iter_child_nodes(node))


def _is_site(parent: ast.AST, field: str, child: object) -> bool:
    """Whether the child builds a set, or its parent iterates it."""
    match child:
        case ast.Set() | ast.SetComp() | ast.Call(func=ast.Name(id="set" | "frozenset")):
            return True
        case ast.Call(func=ast.Attribute(attr="union" | "symmetric_difference")):
            return True
    match parent, field:
        case (ast.For() | ast.comprehension(), "iter") | (ast.Starred(ctx=ast.Load()), "value"):
            return True
        case ast.Call(func=ast.Name(id=name)), "args":
            return name in _ITERATORS and not isinstance(child, ast.Starred)
    return False


def _wrapped(value: ast.expr) -> ast.expr:
    name = ast.copy_location(ast.Name(STABLE, ast.Load()), value)
    return ast.copy_location(ast.Call(name, [value], []), value)
