"""The start-up line that says what runs on our kernels, and what was left to the engine and why."""

from collections import Counter
from collections.abc import Iterable, Mapping

from torch import nn


class Report:
    def __init__(self) -> None:
        self._taken: Counter[str] = Counter()
        self._left: dict[str, Counter[str]] = {}
        self._notes: list[str] = []

    def decide(self, kind: str, objection: str | None) -> bool:
        """Count one layer of this kind, and return whether it is taken."""
        if objection is None:
            self._taken[kind] += 1
        else:
            self._left.setdefault(objection, Counter())[kind] += 1
        return objection is None

    def note(self, sentence: str) -> None:
        self._notes.append(f" {sentence}.")

    def count_unserved(self, modules: Iterable[nn.Module], kinds: Mapping[str, Iterable[str]]) -> None:
        """Count the layers that no part looks at. `kinds` has the names of each kind's classes or base classes.

        By name, since importing them all takes seconds, and a release need not have them all.
        """
        inside: set[nn.Module] = set()
        for module in modules:
            names = {base.__name__ for base in type(module).__mro__}
            kind = next((kind for kind, classes in kinds.items() if names.intersection(classes)), None)
            if kind and module not in inside:
                inside.update(module.modules())
                self.decide(kind, "fastbackend has no kernel for them")

    def __str__(self) -> str:
        left = "; ".join(f"{_tally(layers)} ({objection})" for objection, layers in self._left.items())
        line = f"fastbackend took: {_tally(self._taken) or 'nothing'}. Left to stock: {left or 'nothing'}."
        return line + "".join(self._notes)


def _tally(layers: Counter[str]) -> str:
    return ", ".join(f"{kind} x{count}" for kind, count in layers.items())
