"""Looks names up in a package's source, which is never run."""

import ast
import re
from collections.abc import Iterator
from functools import cache, cached_property
from pathlib import Path
from typing import NamedTuple

Function = ast.FunctionDef | ast.AsyncFunctionDef
# Bases that bring no names of their own.
_PLAIN_BASES = {"ABC", "Generic", "Protocol", "object"}


class Thing(NamedTuple):
    """A module, class or function, and the module that defines it. A value stands for its annotated class."""

    module: str
    node: ast.AST | None


# It exists, but the source does not say what it is, so anything may be below it.
OPAQUE = Thing("", None)


def _statements(body: list[ast.stmt]) -> Iterator[ast.stmt]:
    for statement in body:
        yield statement
        if not isinstance(statement, Function | ast.ClassDef):
            for block in statement, *getattr(statement, "handlers", ()):
                yield from _statements([*getattr(block, "body", ()), *getattr(block, "orelse", ())])


def _stores(node: ast.AST, name: str) -> bool:
    return any(
        isinstance(getattr(part, "ctx", None), ast.Store) and name in (getattr(part, "id", 0), getattr(part, "attr", 0))
        for part in ast.walk(node)
    )


class Source:
    def __init__(self, package: Path) -> None:
        self.name, self._package = package.name, package
        self._modules: dict[str, Thing | None] = {}
        self.member, self.mentions = cache(self._member), cache(self._mentions)

    @cached_property
    def _text(self) -> bytes:
        return b"\n".join(path.read_bytes() for path in self._package.rglob("*.py"))

    def _mentions(self, word: str) -> bool:
        # A pattern that begins with plain text is searched many times faster.
        return bool(re.search(rf"{word}\b(?<!\w{word})".encode(), self._text))

    def _path(self, module: str) -> Path:
        return self._package.parent.joinpath(*module.split("."))

    def module(self, name: str) -> Thing | None:
        if name.partition(".")[0] != self.name:
            return OPAQUE
        if name not in self._modules:
            path = self._path(name)
            files = [file for file in (path / "__init__.py", path.with_suffix(".py")) if file.is_file()]
            found = files or path.is_dir()
            self._modules[name] = Thing(name, ast.parse(files[0].read_bytes() if files else "")) if found else None
        return self._modules[name]

    def find(self, dotted: str) -> Thing | None:
        first, *rest = re.split(r"[.:]", dotted)
        thing = self.module(first)
        for name in rest:
            thing = thing and self.member(thing, name)
        return thing

    def _member(self, owner: Thing, name: str) -> Thing | None:
        if isinstance(owner.node, ast.Module):
            return self.module(f"{owner.module}.{name}") or self._global(owner, name)
        if not isinstance(owner.node, ast.ClassDef) or (name.startswith("__") and name != "__init__"):
            return OPAQUE
        classes = self.ancestry(owner)
        for one in classes:
            if one.node and (found := self._defined(one, name)):
                return found
        return OPAQUE if any(not one.node or _stores(one.node, name) for one in classes) else None

    def ancestry(self, thing: Thing) -> list[Thing]:
        """The class and its bases, depth first."""
        if not isinstance(thing.node, ast.ClassDef):
            return [OPAQUE]
        bases = [getattr(base, "value", base) if isinstance(base, ast.Subscript) else base for base in thing.node.bases]
        known = [self._value(thing.module, base) for base in bases if ast.unparse(base) not in _PLAIN_BASES]
        return [thing, *(one for base in known if base != thing for one in self.ancestry(base))]

    def _global(self, module: Thing, name: str) -> Thing | None:
        if found := self._defined(module, name):
            return found
        for statement in _statements(module.node.body):
            for alias in statement.names if isinstance(statement, ast.Import | ast.ImportFrom) else ():
                if isinstance(statement, ast.Import):
                    if name == (alias.asname or alias.name.partition(".")[0]):
                        return self.module(alias.name if alias.asname else name) or OPAQUE
                elif alias.name == "*" or name == (alias.asname or alias.name):
                    origin = self.module(self._origin(module.module, statement)) or OPAQUE
                    wanted = name if alias.name == "*" else alias.name
                    if origin != module and (found := self.member(origin, wanted)):
                        return found
        # A module can also make its attributes on demand, from a table of their names.
        lazy = self._defined(module, "__getattr__")
        return OPAQUE if lazy and any(getattr(node, "value", 0) == name for node in ast.walk(module.node)) else None

    def _origin(self, module: str, statement: ast.ImportFrom) -> str:
        parts = module.split(".") + ["__init__"] * self._path(module).is_dir()
        return ".".join(filter(None, [*(parts[: -statement.level] if statement.level else []), statement.module]))

    def _defined(self, owner: Thing, name: str) -> Thing | None:
        for statement in _statements(owner.node.body):
            if isinstance(statement, Function | ast.ClassDef) and statement.name == name:
                return Thing(owner.module, statement)
            if isinstance(statement, ast.AnnAssign) and _stores(statement.target, name):
                return self._value(owner.module, statement.annotation)
            if isinstance(statement, ast.Assign) and any(_stores(target, name) for target in statement.targets):
                return OPAQUE
        return None

    def _value(self, module: str, expression: ast.expr) -> Thing:
        """What a base or an annotation names."""
        match expression:
            case ast.BinOp(left=left, right=ast.Constant(value=None)):
                return self._value(module, left)
            case ast.Name(id=name) | ast.Constant(value=str(name)):
                return self._global(self.module(module), name) or OPAQUE
            case ast.Attribute(value=owner, attr=name):
                return self.member(self._value(module, owner), name) or OPAQUE
        return OPAQUE
