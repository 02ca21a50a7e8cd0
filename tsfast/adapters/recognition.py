"""Whether a class runs code that an adapter was written for.

Running a class on sample inputs cannot tell that: an edit may show only at another length, or in
training. So the code itself is compared. A fingerprint covers `forward` and every method, function
and class that it reaches outside the numerical libraries. Comments, layout, annotations and the
names of local variables are left out; any other difference gives another fingerprint.
"""

import ast
import base64
import functools
import hashlib
import inspect
import linecache
import sys
from collections.abc import Iterable, Iterator
from importlib import metadata
from pathlib import Path
from types import CodeType, FunctionType, ModuleType

from torch import nn

# Their functions count by name. An edit to torch or NumPy is not an edit to a model.
_LIBRARIES = {"einops", "numpy", "torch", "transformers", *sys.stdlib_module_names}
_ENTRIES = ("forward", "__call__", "_call_impl", "__getattr__", "__getattribute__")
_UNREAD_FIELDS = {"annotation", "returns", "type_comment", "type_params", "kind", "ctx"}


class Unreadable(Exception):
    """The code that runs cannot be told from its source."""


def _code_objects(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _code_objects(constant)


@functools.lru_cache(8)
def _parse(source: str) -> tuple[ast.Module, set[CodeType]]:
    tree = ast.parse(source)
    return tree, set(_code_objects(compile(tree, "", "exec", dont_inherit=True)))


def definition(function: FunctionType) -> ast.FunctionDef:
    """Its syntax tree, once compiling the source has given the very code that is loaded."""
    code = function.__code__
    source = "".join(linecache.getlines(code.co_filename, function.__globals__))
    try:
        tree, compiled = _parse(source)
    except SyntaxError as error:
        raise Unreadable(f"the source of {code.co_qualname} does not parse") from error
    for statement in tree.body:
        for node in ast.walk(statement):
            if not isinstance(node, ast.FunctionDef):
                continue
            first = node.decorator_list[0] if node.decorator_list else node
            if first.lineno != code.co_firstlineno:
                continue
            if code in compiled:
                return node
            # A notebook compiles each statement alone, which gives other instructions.
            alone = compile(ast.Module([statement], []), "", "exec", dont_inherit=True)
            if code in _code_objects(alone):
                return node
    raise Unreadable(f"the source of {code.co_qualname} is missing, or changed after its import")


def layers_of(function: object) -> Iterator[FunctionType]:
    """A function's decorators, outermost first, and then the function."""
    while function is not None:
        if not isinstance(function, FunctionType):
            raise Unreadable(f"a {type(function).__name__} stands in for a method")
        yield function
        function = getattr(function, "__wrapped__", None)


def _package(value: object) -> str:
    if isinstance(value, FunctionType):  # functools.wraps copies __module__
        return value.__globals__.get("__name__", "").partition(".")[0]
    name = value.__name__ if isinstance(value, ModuleType) else getattr(value, "__module__", "")
    return (name or "").partition(".")[0]


class _Description:
    """The code that a class runs, as nested lists of strings that no Python version changes."""

    def __init__(self, kind: type) -> None:
        self.kind = kind
        self.home = _package(next(c for c in kind.__mro__ if "forward" in vars(c)))
        self.seen: list[object] = []

    def method(self, name: str) -> object:
        """None for an attribute of the instance, and for what a library's base class provides."""
        owner = next((base for base in self.kind.__mro__ if name in vars(base)), nn.Module)
        if owner is nn.Module or (self._is_library(owner) and name != "forward"):
            return None
        return self.value(vars(owner)[name])

    def _is_library(self, value: object) -> bool:
        """transformers is a library to other packages, but its models are models."""
        module = getattr(value, "__module__", None) or ""
        if _package(value) == self.home and ".models." in module:
            return False
        return _package(value) in _LIBRARIES

    def value(self, value: object) -> object:
        if isinstance(value, staticmethod | classmethod):
            return self.value(value.__func__)
        if isinstance(value, property):
            return self.value(value.fget)
        if value is None or isinstance(value, bool | int | float | str):
            return repr(value)
        if isinstance(value, ModuleType):
            return value.__name__
        if not isinstance(value, FunctionType | type):
            named = inspect.isroutine(value) and self._is_library(value)
            return f"{_package(value)}.{value.__name__}" if named else type(value).__name__  # type: ignore[attr-defined]
        if any(value is earlier for earlier in self.seen):
            return ["again", value.__name__]
        if isinstance(value, FunctionType):
            self.seen.append(value)
            return [self._function(layer) for layer in layers_of(value)]
        if self._is_library(value):
            return f"{_package(value)}.{value.__name__}"
        self.seen.append(value)
        members = [pair for pair in vars(value).items() if not pair[0].startswith("__annotate")]
        # A dataclass's methods are generated from its fields.
        fields = list(getattr(value, "__dataclass_fields__", ()))
        kinds = FunctionType | property | staticmethod | classmethod
        return fields or [[n, self.value(m)] for n, m in members if isinstance(m, kinds)]

    def _function(self, function: FunctionType) -> object:
        if _package(function) in _LIBRARIES and ".models." not in function.__globals__["__name__"]:
            return f"{_package(function)}.{function.__code__.co_name}"
        return _Body(function, self).described()


class _Body:
    """One function's part of a description. Its local variables are numbered as they appear."""

    def __init__(self, function: FunctionType, whole: _Description) -> None:
        node = definition(function)
        statements = node.body if ast.get_docstring(node) is None else node.body[1:]
        self.function, self.whole, self.roots = function, whole, [node.args, *statements]
        nodes = [part for root in self.roots for part in ast.walk(root)]
        # Parameters, inner functions and imports are bound by their spelling, so they keep it.
        self.spelled = {part.arg for part in nodes if isinstance(part, ast.arg)}
        self.spelled |= {getattr(n, "asname", None) or getattr(n, "name", "") for n in nodes}
        stored = [n for n in nodes if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store)]
        self.variables = {name.id for name in stored} - self.spelled
        self.numbers: dict[str, int] = {}

    def described(self) -> object:
        return self._node(self.roots)

    def _module(self, node: ast.AST) -> ModuleType | None:
        if not isinstance(node, ast.Name) or node.id in self.variables | self.spelled:
            return None
        found = self.function.__globals__.get(node.id)
        return found if isinstance(found, ModuleType) else None

    def _in_library(self, node: ast.AST) -> str | None:
        """The full name of something in a library, however it was imported."""
        if isinstance(node, ast.Attribute):
            start = self._in_library(node.value)
            return start and f"{start}.{node.attr}"
        module = self._module(node)
        return module.__name__ if module and _package(module) in _LIBRARIES else None

    def _name(self, name: str) -> object:
        if name in self.variables:
            return self.numbers.setdefault(name, len(self.numbers))
        if name in self.function.__code__.co_freevars:
            return ["enclosed", name]
        if name in self.spelled or name not in self.function.__globals__:
            return name
        return self.whole.value(self.function.__globals__[name])

    def _node(self, node: object) -> object:
        if isinstance(node, list):
            return [self._node(item) for item in node]
        if not isinstance(node, ast.AST):
            return repr(node)
        if full_name := self._in_library(node):
            return full_name
        if isinstance(node, ast.Name):
            return self._name(node.id)
        fields = [value for name, value in ast.iter_fields(node) if name not in _UNREAD_FIELDS]
        described = [type(node).__name__, *map(self._node, fields)]
        if isinstance(node, ast.Attribute):
            if isinstance(node.value, ast.Name) and node.value.id == "self":
                described.append(self.whole.method(node.attr))
            elif module := self._module(node.value):
                described.append(self.whole.value(getattr(module, node.attr, None)))
        return described


def fingerprint(kind: type) -> str:
    """Of what calling an instance runs. Raises `Unreadable`."""
    description = _Description(kind)
    described = [description.method(name) for name in _ENTRIES]
    return hashlib.sha256(repr(described).encode()).hexdigest()[:16]


@functools.cache
def _recorded_hashes(distribution: str) -> dict[str, str]:
    try:
        files = metadata.files(distribution) or []
    except metadata.PackageNotFoundError:
        return {}
    return {str(file.locate()): file.hash.value for file in files if file.hash}


def _functions(members: Iterable[object]) -> list[FunctionType]:
    """With their decorators."""
    found = (getattr(member, "__func__", member) for member in members)
    return [layer for one in found if isinstance(one, FunctionType) for layer in layers_of(one)]


def is_unpatched(kind: type, package: str) -> bool:
    """Whether the class is that package's, and no one else's function has been put into it."""
    if _package(kind) != package or not isinstance(vars(kind).get("forward"), FunctionType):
        return False
    return all(_package(function) in _LIBRARIES for function in _functions(vars(kind).values()))


def is_as_released(kind: type, package: str) -> bool:
    """Whether the class belongs to an installed package, and is as its installer recorded it."""
    if package == "torch":  # a library, whose code counts by name
        return is_unpatched(kind, package)
    if not is_unpatched(kind, package):
        return False
    module = sys.modules[kind.__module__]
    path = Path(module.__file__ or "")
    recorded = _recorded_hashes(package).get(str(path))
    if recorded is None:
        return False
    digest = base64.urlsafe_b64encode(hashlib.sha256(path.read_bytes()).digest())
    helpers = _functions(value for value in vars(module).values() if inspect.isfunction(value))
    unpatched = all(_package(function) in _LIBRARIES for function in helpers)
    return unpatched and recorded == digest.decode().rstrip("=")
