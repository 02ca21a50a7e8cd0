"""Telling self-attention from cross-attention by how its owner's code calls it.

Distances between two different sequences mean nothing, so only the first gets biases or a window.
"""

import ast
from collections.abc import Iterator
from types import FunctionType
from typing import Literal, NamedTuple

from torch import nn

from .base import Adapter
from .recognition import Unreadable, definition, layers_of

Role = Literal["self", "cross", "unknown"]

_CONTAINERS = (nn.ModuleList, nn.ModuleDict)


class _Argument(NamedTuple):
    position: int
    names: tuple[str, ...]

    def of(self, call: ast.Call) -> ast.expr | None:
        if self.position < len(call.args):
            return call.args[self.position]
        return next((given.value for given in call.keywords if given.arg in self.names), None)


_QUERY = _Argument(0, ("query", "queries", "q", "hidden_states"))
_KEY = _Argument(1, ("key", "keys", "k", "key_value_states"))


def _methods(owner: nn.Module) -> Iterator[ast.FunctionDef]:
    kind = owner._original if isinstance(owner, Adapter) else type(owner)
    seen = set(vars(nn.Module)) - {"forward"}
    for base in kind.__mro__:
        for name, member in vars(base).items():
            if name not in seen and isinstance(member, FunctionType):
                seen.add(name)
                try:
                    yield definition([*layers_of(member)][-1])
                except Unreadable:
                    continue


def _mentions(node: ast.AST, attribute: str) -> bool:
    return any(ast.unparse(part) == f"self.{attribute}" for part in _attributes(node))


def _attributes(node: ast.AST) -> Iterator[ast.Attribute]:
    return (part for part in ast.walk(node) if isinstance(part, ast.Attribute))


def _calls(method: ast.FunctionDef, attribute: str) -> Iterator[ast.Call]:
    """Of `self.attribute`, of an item of it, or of a loop's variable over it."""
    callees = {f"self.{attribute}"}
    for loop in ast.walk(method):
        if isinstance(loop, ast.For | ast.comprehension) and _mentions(loop.iter, attribute):
            zipped = isinstance(loop.iter, ast.Call) and isinstance(loop.target, ast.Tuple)
            targets = [loop.target]
            if zipped and len(loop.iter.args) == len(loop.target.elts):  # type: ignore[attr-defined]
                pairs = zip(loop.iter.args, loop.target.elts, strict=True)  # type: ignore[attr-defined]
                targets = [target for source, target in pairs if _mentions(source, attribute)]
            callees |= {n.id for t in targets for n in ast.walk(t) if isinstance(n, ast.Name)}
    for call in ast.walk(method):
        if isinstance(call, ast.Call):
            callee = call.func.value if isinstance(call.func, ast.Subscript) else call.func
            if ast.unparse(callee) in callees:
                yield call


def _assignment(method: ast.FunctionDef, name: str, line: int) -> ast.Assign | None:
    """The last one to `name` that ends before that line."""
    found = [
        node
        for node in ast.walk(method)
        if isinstance(node, ast.Assign)
        and (node.end_lineno or node.lineno) < line
        and any(_binds(target, name) for target in node.targets)
    ]
    return max(found, key=lambda node: node.lineno, default=None)


def _binds(target: ast.expr, name: str) -> bool:
    parts = target.elts if isinstance(target, ast.Tuple) else [target]
    return any(isinstance(part, ast.Name) and part.id == name for part in parts)


def _spelled_out(method: ast.FunctionDef, node: ast.expr) -> str:
    """The expression, or what a plain assignment gave the variable: `q = k = x + position`."""
    made = _assignment(method, node.id, node.lineno) if isinstance(node, ast.Name) else None
    if made is None or not all(isinstance(target, ast.Name) for target in made.targets):
        return ast.unparse(node)
    return _spelled_out(method, made.value)


def _origin(method: ast.FunctionDef, node: ast.expr) -> ast.expr:
    """What projected heads were made from, going back through first operands."""
    if isinstance(node, ast.Name):
        made = _assignment(method, node.id, node.lineno)
        if made is None or made not in method.body:
            return node
        value, target = made.value, made.targets[0]
        if isinstance(value, ast.Tuple) and isinstance(target, ast.Tuple):
            pairs = zip(target.elts, value.elts, strict=False)
            value = next((own for name, own in pairs if _binds(name, node.id)), value)
        return _origin(method, value)
    if isinstance(node, ast.BinOp):
        return _origin(method, node.left)
    if isinstance(node, ast.Call):
        holder = node.func.value if isinstance(node.func, ast.Attribute) else None
        if holder is not None and ast.unparse(holder).partition(".")[0] not in (
            "self",
            "torch",
            "F",
        ):
            return _origin(method, holder)  # a tensor's method
        if isinstance(holder, ast.Call) or not node.args:
            return node if holder is None else _origin(method, holder)
        return _origin(method, node.args[0])
    return node


def _parameter(method: ast.FunctionDef, node: ast.expr) -> _Argument | None:
    names = [parameter.arg for parameter in method.args.args[1:]]
    if method.name != "forward" or not isinstance(node, ast.Name) or node.id not in names:
        return None
    return _Argument(names.index(node.id), (node.id,))


def role_of(
    modules: dict[str, nn.Module],
    path: str,
    projected: bool,
    query: _Argument = _QUERY,
    key: _Argument = _KEY,
) -> Role:
    """Of the module at `path` among a model's named modules.

    `projected` says that it takes heads, not tokens. The model itself counts as self-attention
    unless its queries and keys are plainly different things, since its caller is unknown.
    """
    owner_path, _, attribute = path.rpartition(".")
    while owner_path and isinstance(modules[owner_path], _CONTAINERS):
        owner_path, _, attribute = owner_path.rpartition(".")
    if not path or isinstance(modules[owner_path], _CONTAINERS):
        return (
            "self" if {*query.names} & {*_QUERY.names} and {*key.names} & {*_KEY.names} else "cross"
        )
    roles: set[Role] = set()
    for method in _methods(modules[owner_path]):
        for call in _calls(method, attribute):
            q, k = query.of(call), key.of(call)
            if q is None or isinstance(q, ast.Starred) or isinstance(k, ast.Starred):
                roles.add("unknown")
                continue
            if k is not None and projected:
                q, k = _origin(method, q), _origin(method, k)
            if k is None or _spelled_out(method, q) == _spelled_out(method, k):
                roles.add("self")
                continue
            passed_on = _parameter(method, q), _parameter(method, k)
            if passed_on[0] is None or passed_on[1] is None:
                roles.add("cross")
            else:
                roles.add(role_of(modules, owner_path, False, passed_on[0], passed_on[1]))
    if "cross" in roles:
        return "cross"
    return "self" if roles == {"self"} else "unknown"
