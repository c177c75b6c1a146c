"""Takes several engines through the same steps."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, closing
from itertools import product
from typing import Any

from fastbackend.compare.process import ChildError

Step = tuple[str, Callable[[str, Any], None]]  # what it does, and a function of a variant and its engine
OnStep = Callable[[str, float], None]  # is told what comes next, and the share of the steps that are done


def take_turns(
    sides: Mapping[str, Any], together: int, start: Callable[[str], Any], steps: Sequence[Step], on_step: OnStep
) -> None:
    """Runs `together` variants at a time. The side of one that fails gets an `error` and a `log_tail`."""
    variants, done = list(sides), 0
    for first in range(0, len(variants), together):
        with ExitStack() as stack:
            engines = {variant: stack.enter_context(closing(start(variant))) for variant in variants[first:][:together]}
            # Engines take turns at each step, so that a drift in the GPU's clocks falls on all of them.
            for (doing, step), (variant, engine) in product(steps, engines.items()):
                side = sides[variant]
                if side.error is None:
                    on_step(f"{variant}: {doing}", done / (len(steps) * len(sides)))
                    try:
                        step(variant, engine)
                    except ChildError as error:
                        side.error, side.log_tail = str(error), error.tail
                done += 1
