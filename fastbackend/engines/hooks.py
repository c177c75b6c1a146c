"""How the adapters attach to an engine, and stand back from a release that lacks what they attach to."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pkgutil import resolve_name
from typing import Any

from fastbackend.engines.report import Report

# What a name that is gone or a signature that has changed raises. Bad settings raise ValueError, and stop the start.
_MISMATCHES = (ImportError, AttributeError, TypeError)


def hook_objection(*names: str) -> str | None:
    """Why one `module` or `module:attribute` cannot be had. An adapter's module stands for all that it imports."""
    for name in names:
        try:
            resolve_name(name if ":" in name else f"{name}:")
        except _MISMATCHES as error:
            return _objection(error)
    return None


def objection_of(check: Callable[..., str | None], *arguments: Any) -> str | None:
    """What `check` objects to, which may be that the engine lacks something it reads."""
    try:
        return check(*arguments)
    except _MISMATCHES as error:
        return _objection(error)


def subclass_objection(ours: type, base: type) -> str | None:
    """Why the engine could not use our subclass of `base`. It would find that out only at the first step."""
    if missing := sorted(getattr(ours, "__abstractmethods__", ())):
        return _objection(f"{base.__name__} needs {', '.join(missing)}")
    for name in vars(ours):
        if inspect.isfunction(stock := getattr(base, name, None)) or inspect.ismethod(stock):
            theirs, mine = (inspect.signature(method).parameters for method in (stock, getattr(ours, name)))
            if new := sorted(theirs.keys() - mine.keys() - {"args", "kwargs"}):
                return _objection(f"{base.__name__}.{name} takes {', '.join(new)}")
    return None


@contextmanager
def guarded(part: str, report: Report) -> Iterator[None]:
    """Leave the rest of a part to stock code if the engine is not as the block expects.

    Nothing is undone, so the block must change the model in steps that each leave it right.
    """
    try:
        yield
    except _MISMATCHES as error:
        report.decide(part, _objection(error))


@contextmanager
def replaced(owner: object, name: str, value: object) -> Iterator[None]:
    """Give an attribute of a module, class or instance another value inside this context. It must exist."""
    stock, own = inspect.getattr_static(owner, name), name in vars(owner)
    setattr(owner, name, value)
    try:
        yield
    finally:
        if own:
            setattr(owner, name, stock)
        else:
            delattr(owner, name)


def _objection(error: Exception | str) -> str:
    # An ImportError ends with the module's path in brackets.
    cause = str(error).partition("\n")[0].partition(" (/")[0]
    return f"fastbackend cannot attach to this release: {cause}"
