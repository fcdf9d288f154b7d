"""Makes the sets that a workflow's own code builds iterate repeatably, as `sets.py` does for stored ones.

Python has no hook for building or iterating a set. So when a snapshot's module is compiled, the expressions
in its `async def`s that do either are wrapped in a call of `sets.stable`, which changes nothing outside a
workflow. Plain functions are left alone, since compilers such as Numba read their bytecode.
"""

import ast
from typing import Any

STABLE = "__forerun_stable__"  # the module's name for `sets.stable`

_BUILDERS = frozenset({"set", "frozenset"})
_ITERATORS = frozenset({"list", "tuple", "iter", "enumerate", "zip", "map", "filter", "sorted", "min", "max"})


def wrap_set_sites(module: ast.Module) -> ast.Module:
    pending: list[ast.AST] = [module]
    while pending:
        if isinstance(node := pending.pop(), ast.AsyncFunctionDef):
            node.body = [_Wrapper().visit(statement) for statement in node.body]
        else:
            pending += ast.iter_child_nodes(node)
    return module


class _Wrapper(ast.NodeTransformer):
    def visit(self, node: ast.AST) -> Any:
        if isinstance(node, ast.FunctionDef) and node.decorator_list:
            return node
        match node := self.generic_visit(node):
            case (
                ast.Set()
                | ast.SetComp()
                | ast.Call(func=ast.Attribute(attr="union" | "symmetric_difference"))
            ):
                return _wrapped(node)
            case ast.Call(func=ast.Name(id=name)) if name in _BUILDERS:
                return _wrapped(node)
            case ast.Call(func=ast.Name(id=name)) if name in _ITERATORS:
                node.args = [each if isinstance(each, ast.Starred) else _wrapped(each) for each in node.args]
            case ast.For() | ast.comprehension():
                node.iter = _wrapped(node.iter)
            case ast.Starred(ctx=ast.Load()):
                node.value = _wrapped(node.value)
        return node


def _wrapped(value: ast.expr) -> ast.expr:
    name = ast.copy_location(ast.Name(STABLE, ast.Load()), value)
    return ast.copy_location(ast.Call(name, [value], []), value)
