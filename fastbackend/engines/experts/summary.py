"""What the start-up line says about layers of experts."""

from collections.abc import Iterable
from typing import NamedTuple

from torch import nn

from fastbackend.engines.experts.layer import Experts
from fastbackend.engines.report import Report


class ExpertsVerdict(NamedTuple):
    """Kept by a layer as `experts_verdict`, since loading removes what it was reached on."""

    experts: Experts | str  # or the objection
    routing_objection: str | None = None


def count_experts(modules: Iterable[nn.Module], class_name: str, objection: str | None, report: Report) -> None:
    """Count the layers of this class or base class, which is named so that a dense model need not import it.

    `objection` is for those that have no verdict.
    """
    for layer in modules:
        if any(base.__name__ == class_name for base in type(layer).__mro__):
            verdict = vars(layer).get("experts_verdict") or ExpertsVerdict(objection or "the model builds them itself")
            if isinstance(verdict.experts, str):
                report.decide("experts", verdict.experts)
            else:
                report.decide(verdict.experts.kind(layer), None)
                report.decide("routing", verdict.routing_objection)
