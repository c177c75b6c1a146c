"""How the adapters attach to an engine, and stand back from a release that lacks what they attach to."""

from collections.abc import Iterator
from contextlib import contextmanager
from inspect import getattr_static
from pkgutil import resolve_name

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
    stock, own = getattr_static(owner, name), name in vars(owner)
    setattr(owner, name, value)
    try:
        yield
    finally:
        if own:
            setattr(owner, name, stock)
        else:
            delattr(owner, name)


def _objection(error: Exception) -> str:
    # An ImportError ends with the module's path in brackets.
    cause = str(error).partition("\n")[0].partition(" (/")[0]
    return f"fastbackend cannot attach to this release: {cause}"
