"""Finds what one of our files uses of an engine, and reports what a release does not have.

A file may do without what it reads through `getattr` with a default, tests with `hasattr`, or imports under a handler
of ImportError.
"""

import ast
import re
from collections.abc import Iterator

from releases.source import OPAQUE, Function, Source, Thing

Problems = Iterator[tuple[int, str]]  # a line of our file, and what is wrong there


def _optional_names(tree: ast.Module) -> set[str]:
    names = set()
    for node in ast.walk(tree):
        match node:
            case (
                ast.Call(func=ast.Name(id="hasattr"), args=[_, ast.Constant(value=name)])
                | ast.Call(func=ast.Name(id="getattr"), args=[_, ast.Constant(value=name), _])
            ):
                names.add(name)
    return names


def _other_libraries(tree: ast.Module, engine: str) -> set[str]:
    """The names that the file imports from elsewhere than the engine. What is below them is not the engine's."""
    return {
        alias.asname or alias.name.partition(".")[0]
        for node in ast.walk(tree)
        if isinstance(node, ast.Import | ast.ImportFrom)
        for alias in node.names
        if engine not in (getattr(node, "module", None) or alias.name).split(".")
    }


def _root(node: ast.expr) -> str:
    return _root(node.value) if isinstance(node, ast.Attribute) else getattr(node, "id", "")


def _expects_failure(node: ast.AST) -> bool:
    handlers = [*(handler.type for handler in getattr(node, "handlers", ())), *getattr(node, "items", ())]
    return any(re.search("ImportError|ModuleNotFoundError", ast.unparse(handler)) for handler in handlers if handler)


def _parameters(function: Function) -> list[str]:
    return [parameter.arg for parameter in (*function.args.args, *function.args.kwonlyargs)]


def _is_abstract(function: Function) -> bool:
    return any("abstractmethod" in ast.unparse(decorator) for decorator in function.decorator_list)


def _methods(node: ast.ClassDef) -> dict[str, Function]:
    return {member.name: member for member in node.body if isinstance(member, Function)}


class Uses:
    def __init__(self, tree: ast.Module, release: Source, our_names: set[str]) -> None:
        """`our_names` are the attributes that our own code and Python define."""
        self._tree, self._release = tree, release
        self._optional = _optional_names(tree)
        self._our_names, self._others = our_names, _other_libraries(tree, release.name)

    def problems(self) -> Problems:
        return self._visit(self._tree, {}, optional=False)

    def _visit(self, node: ast.AST, scope: dict[str, Thing], optional: bool) -> Problems:
        if isinstance(node, Function):
            scope = scope | {one.arg: self._thing(one.annotation, scope) or OPAQUE for one in node.args.args}
        problems = list(self._check(node, scope))
        yield from () if optional else problems
        skipped = self._not_run(node, scope)
        for child in ast.iter_child_nodes(node):
            yield from self._visit(child, scope, optional or _expects_failure(node) or child in skipped)

    def _not_run(self, node: ast.AST, scope: dict[str, Thing]) -> list[ast.AST]:
        """The branch that is for other releases, where the code asks what this one offers."""
        match node:
            case ast.BoolOp(op=ast.Or(), values=[test, *otherwise]):
                then = []
            case ast.IfExp(test=test, body=body, orelse=orelse):
                then, otherwise = [body], [orelse]
            case ast.If(test=test, body=then, orelse=otherwise):
                pass
            case _:
                return []
        match test:
            case ast.Call(func=ast.Name(id="hasattr" | "getattr"), args=[owner, ast.Constant(value=name), *_]):
                if (thing := self._thing(owner, scope) or OPAQUE).node:
                    return otherwise if self._release.member(thing, name) else then
        return []

    def _thing(self, node: ast.AST | None, scope: dict[str, Thing]) -> Thing | None:
        match node:
            case ast.Name(id=name):
                return scope.get(name, OPAQUE)
            case ast.Attribute(value=owner, attr=name):
                return self._release.member(self._thing(owner, scope) or OPAQUE, name)
        return OPAQUE

    def _check(self, node: ast.AST, scope: dict[str, Thing]) -> Problems:
        release = self._release
        match node:
            case ast.Import(names=aliases):
                for alias in aliases:
                    bound = alias.name if alias.asname else alias.name.partition(".")[0]
                    scope[alias.asname or bound] = release.module(bound) or OPAQUE
                    if not release.module(alias.name):
                        yield node.lineno, f"no module {alias.name}"
            case ast.ImportFrom(module=str(module), names=aliases):
                for alias in aliases:
                    found = (origin := release.module(module)) and release.member(origin, alias.name)
                    scope[alias.asname or alias.name] = found or OPAQUE
                    if not found:
                        yield node.lineno, f"no {module}.{alias.name}"
            case ast.Assign(targets=[ast.Name(id=name)], value=value):
                scope[name] = self._thing(value, scope) or OPAQUE
            case ast.Constant(value=str(text)) if re.fullmatch(rf"{release.name}([.:]\w+)+", text):
                if "fastbackend" not in text and not release.find(text):
                    yield node.lineno, f"no {text}"
            case ast.Attribute(attr=name, ctx=ast.Load()) if (
                name not in self._optional and _root(node) not in self._others
            ):
                if not self._thing(node, scope):
                    yield node.lineno, f"no {ast.unparse(node)}"
                elif name not in self._our_names and not release.mentions(name):
                    yield node.lineno, f"nothing is called {name}"
            case ast.Call(func=ast.Name(id="replaced"), args=[owner, ast.Constant(value=name), *_]):
                if name not in self._optional and not release.member(self._thing(owner, scope) or OPAQUE, name):
                    yield node.lineno, f"no {ast.unparse(owner)}.{name}"
            case ast.Call(func=function):
                yield from self._check_call(node, self._thing(function, scope) or OPAQUE)
            case ast.ClassDef():
                yield from self._check_subclass(node, scope)

    def _check_call(self, call: ast.Call, callee: Thing) -> Problems:
        if isinstance(callee.node, Function) and not callee.node.args.kwarg:
            known = _parameters(callee.node)
            for keyword in call.keywords:
                if keyword.arg and keyword.arg not in known:
                    yield call.lineno, f"{callee.node.name} takes no {keyword.arg}"
            if len(call.args) > len(known) and not callee.node.args.vararg:
                yield call.lineno, f"{callee.node.name} takes fewer arguments"

    def _check_subclass(self, ours: ast.ClassDef, scope: dict[str, Thing]) -> Problems:
        bases = [one for base in ours.bases for one in self._release.ancestry(self._thing(base, scope) or OPAQUE)]
        stock = {name: method for one in reversed(bases) if one.node for name, method in _methods(one.node).items()}
        mine = _methods(ours)
        for name, method in stock.items():
            if name not in mine:
                if _is_abstract(method) and name not in self._our_names:
                    yield ours.lineno, f"{ours.name} lacks the abstract method {name}"
            elif (name != "__init__" or _is_abstract(method)) and not mine[name].args.kwarg:
                # Parameters that are only passed by position may have other names.
                new = _parameters(method)[len(_parameters(mine[name])) :]
                if new and not mine[name].args.vararg:
                    yield mine[name].lineno, f"{ours.name}.{name} is also given {', '.join(new)}"
