"""Looks for a kernel's fastest config by measuring, one group of settings after another."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

from fastbackend.bench import timing
from fastbackend.bench.measure import one_line

Config = TypeVar("Config")

# A change that gains less than this may be noise, and is not made.
_MARGIN = 1.01


@dataclass
class Trial(Generic[Config]):
    config: Config
    us: float | None = None
    final_us: float | None = None  # from the closer second round
    error: str | None = None


def descend(
    start: Config,
    steps: Iterable[Callable[[Config], Iterable[Config]]],
    call: Callable[[Config, int], Tensor],
    count: int,
    check: Callable[[Tensor], str | None],
) -> tuple[Trial[Config] | None, list[Trial[Config]]]:
    """The fastest config whose output passes `check`, and a trial for each that was tried, with `start` first.

    Each of `steps` lists rivals of the best config so far. `call` is timed in runs of `count`.
    """
    trials: dict[Config, Trial[Config]] = {}
    graphs: dict[Config, timing.Graph] = {}
    best = start
    for step in steps:
        for config in (best, *step(best)):
            if config not in trials:
                trials[config] = Trial(config)
                try:
                    graphs[config] = timing.capture(partial(call, config), count)
                except Exception as error:  # libraries refuse a config with exceptions of every type
                    trials[config].error = one_line(error)
        times = _race(graphs, trials, check, {best, *step(best)})
        fastest = min(times, key=times.__getitem__, default=best)
        if best not in times or times[fastest] * _MARGIN < times[best]:
            best = fastest
        # A graph holds the scratch memory of its calls.
        graphs = {config: graphs[config] for config in (start, best) if config in graphs and not trials[config].error}
    if len(graphs) > 1:
        final = timing.replay_in_turn(graphs, rounds=6)
        for config, us in final.items():
            trials[config].final_us = us
        best = best if final[best] * _MARGIN < final[start] else start
    return trials[best] if best in graphs else None, list(trials.values())


def _race(
    graphs: dict[Any, timing.Graph],
    trials: dict[Any, Trial[Any]],
    check: Callable[[Tensor], str | None],
    field: set[Any],
) -> dict[Any, float]:
    """The times of those in `field` whose output is right."""
    running = {config: graph for config, graph in graphs.items() if config in field}
    for graph in running.values():
        graph.output.fill_(torch.nan)
    times = timing.replay_in_turn(running, rounds=3) if running else {}
    for config, us in times.items():
        trials[config].us, trials[config].error = us, check(running[config].output)
    return {config: us for config, us in times.items() if not trials[config].error}
