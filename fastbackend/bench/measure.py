"""Times and checks every implementation of one case."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from fastbackend.bench import timing

OURS = "fastbackend"
TOLERANCE = 0.03
_PLANS_IN_A_RUN = 32
_FLUSHED = torch.finfo(torch.float32).tiny  # A GPU's fast arithmetic makes zero of anything smaller.


class Contender(NamedTuple):
    call: timing.Call  # returns the output
    gpu_plan: timing.Call | None = None  # work done once a step, outside the timed calls
    host_plan: timing.Call | None = None
    tolerance: float = TOLERANCE
    expected: Callable[[], Tensor] | None = None  # if it is a yardstick that computes something else
    afresh: Callable[[], Tensor] | None = None  # if its calls change their inputs: the output of one on new inputs
    negligible: float = 0  # an error that is allowed however small the output


class Inputs(Protocol):
    """The tensors of a case. Call i of a run of `count` reads the i-th weight or cache."""

    count: int

    def expected(self) -> Tensor:
        """The fp32 result of the run's last call."""


@dataclass
class Measurement:
    us: float | None = None
    host_us: float | None = None
    plan_us: float | None = None
    error: str | None = None  # why it did not run, or how its output is wrong


@dataclass
class Result:
    group: str
    case: str
    flops: int
    traffic: int  # bytes, with each input read once and each output written once
    measurements: dict[str, Measurement]

    def ratio(self, peer: str) -> float | None:
        """The peer's time over ours, if both gave the right output."""
        theirs, ours = self.measurements[peer], self.measurements[OURS]
        if theirs.error or ours.error or theirs.us is None or ours.us is None:
            return None
        return theirs.us / ours.us


def _root_mean_square(rows: Tensor) -> Tensor:
    """Scaled first, or the squares would leave fp32's range long before the values do."""
    largest = rows.abs().amax(-1, keepdim=True).clamp_min(_FLUSHED)
    return largest * (rows / largest).square_().mean(-1, keepdim=True).sqrt()


def mismatch(output: Tensor, expected: Tensor, tolerance: float = TOLERANCE, negligible: float = 0) -> str | None:
    """How `output` is wrong, or None. Each element's allowance grows with its size and its row's root mean square."""
    limits = torch.finfo(output.dtype)
    underflow = max(limits.tiny * limits.eps, _FLUSHED, negligible)
    allowance = tolerance * (expected.abs() + _root_mean_square(expected)) + underflow
    output = output.reshape(expected.shape)
    right = (output - expected).abs() <= allowance
    if right.all():
        return None
    flat = right.flatten().byte().argmin()
    first = [int(index) for index in torch.unravel_index(flat, right.shape)]
    return (
        f"wrong output in {int((~right).sum())} of {right.numel()} elements: "
        f"{first} is {float(output.flatten()[flat]):.4g}, expected {float(expected.flatten()[flat]):.4g}"
    )


def one_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__


def measure(
    inputs: Inputs, makers: Mapping[str, Callable[[], Contender]], effort: timing.Effort = timing.THOROUGH
) -> dict[str, Measurement]:
    """Time the contenders in turn and check what the timed replays wrote. One that cannot run gets the reason."""
    measurements = {name: Measurement() for name in makers}
    contenders, graphs, plans = {}, {}, {}
    for name, make in makers.items():
        try:
            contender = make()
            if contender.gpu_plan and effort.overheads:
                plans[name] = timing.capture(contender.gpu_plan, _PLANS_IN_A_RUN)
            graph = timing.capture(contender.call, inputs.count)
            if not contender.afresh:
                graph.output.fill_(torch.nan)  # This also raises a launch error that the contender left unreported.
        except Exception as error:  # libraries refuse a case with exceptions of every type
            measurements[name].error = one_line(error)
        else:
            contenders[name], graphs[name] = contender, graph
    times = timing.replay_in_turn(graphs, effort.rounds)
    for name, us in timing.replay_in_turn(plans, rounds=4).items():
        measurements[name].plan_us = us
    expected = inputs.expected()
    for name, contender in contenders.items():
        measurement = measurements[name]
        right = contender.expected() if contender.expected else expected
        output = contender.afresh() if contender.afresh else graphs[name].output
        measurement.us = times[name]
        measurement.error = mismatch(output, right, contender.tolerance, contender.negligible)
        if effort.overheads:
            measurement.host_us = timing.host_time(contender.call, inputs.count)
            if contender.host_plan:
                measurement.plan_us = timing.host_time(contender.host_plan, 1)
    return measurements
