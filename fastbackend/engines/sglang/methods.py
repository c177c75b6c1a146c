"""Tells SGLang's own code from what a subclass or another plugin has put in its place."""

from pkgutil import resolve_name

from fastbackend.engines.hooks import hook_objection

_FORWARDS = "forward", "forward_native", "forward_cuda"


def stock_class(name: str) -> type | None:
    """`module:Class`, or None in a release that lacks it."""
    return None if hook_objection(name) else resolve_name(name)


def is_stock(owner: object, *methods: str) -> bool:
    """Whether each of these methods that `owner` has is as SGLang wrote it, so that we may skip it."""
    for name in methods:
        function = getattr(type(owner), name, None)
        # A hook's wrapper takes the name and the module of what it wraps, but its globals are the hook registry's.
        home = getattr(function, "__globals__", {}).get("__name__", "")
        foreign = not home.startswith("sglang.") or home.startswith("sglang.srt.plugins.")
        if name in vars(owner) or (function is not None and foreign):
            return False
    return True


def runs(module: object, known: type) -> bool:
    """Whether it is a `known`, or of a subclass that leaves every `forward` as SGLang wrote it."""
    same = all(getattr(type(module), name, None) is getattr(known, name, None) for name in _FORWARDS)
    return isinstance(module, known) and same and is_stock(module, *_FORWARDS)
