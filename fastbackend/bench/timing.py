"""Times GPU work by replaying CUDA graphs in turn. All times are microseconds a call."""

import math
import time
from collections.abc import Callable, Mapping
from functools import cache
from itertools import pairwise
from statistics import median
from typing import Any, NamedTuple, TypeVar

import torch

Call = Callable[[int], Any]  # given its place in the run, by which it picks its weight or cache
Name = TypeVar("Name")

L2_BYTES = 50 << 20
RUN_US = 2000
ROUNDS = 12  # two, three or four graphs each take every place in the order equally often


class Effort(NamedTuple):
    """How long a case is measured for."""

    run_us: float
    rounds: int
    overheads: bool  # whether planning and the host's time are measured too


THOROUGH, QUICK = Effort(RUN_US, ROUNDS, True), Effort(1000, 4, False)


class Graph(NamedTuple):
    replay: Callable[[], None]
    calls: int
    output: Any  # what the last call returned, rewritten by every replay


def run_length(flops: int, traffic: int, run_us: float = RUN_US) -> int:
    """How many calls last about `run_us` on a Hopper GPU and move several times its L2."""
    estimate_us = 3 + max(flops / 700e6, traffic / 3e6)
    return min(512, math.ceil(max(run_us / estimate_us, 4 * L2_BYTES / traffic)))


@cache
def _capture_stream() -> torch.cuda.Stream:
    return torch.cuda.Stream()


def capture(call: Call, count: int) -> Graph:
    """Capture `call(0)` to `call(count - 1)`."""
    # `torch.cuda.graph` empties the allocator's cache first, which takes longer than the replays do.
    graph, stream = torch.cuda.CUDAGraph(), _capture_stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        call(0)  # modules load, and libraries make their workspaces for this stream
        graph.capture_begin()
        try:
            for index in range(count - 1):
                call(index)
            output = call(count - 1)
        finally:
            graph.capture_end()
    torch.cuda.current_stream().wait_stream(stream)
    return Graph(graph.replay, count, output)


def replay_in_turn(graphs: Mapping[Name, Graph], rounds: int = ROUNDS) -> dict[Name, float]:
    """The median time of each graph. The order rotates, so that clocks that sag under load slow all of them alike."""
    names = list(graphs)
    order = [names[(turn + place) % len(names)] for turn in range(rounds) for place in range(len(names))]
    events = [torch.cuda.Event(enable_timing=True) for _ in range(len(order) + 1)]
    # Untimed replays upload the graphs and let the host get ahead, so that no timed one waits for its launch.
    for name in [*names, *names[-1:]]:
        graphs[name].replay()
    events[0].record()
    for name, event in zip(order, events[1:], strict=True):
        graphs[name].replay()
        event.record()
    events[-1].synchronize()
    samples: dict[Name, list[float]] = {name: [] for name in names}
    for name, (start, end) in zip(order, pairwise(events), strict=True):
        samples[name].append(1e3 * start.elapsed_time(end) / graphs[name].calls)
    return {name: median(times) for name, times in samples.items()}


def time_in_turn(calls: Mapping[Name, Call], count: int, rounds: int = ROUNDS) -> dict[Name, float]:
    """Capture a run of `count` calls of each callable, and replay the runs in turn."""
    return replay_in_turn({name: capture(call, count) for name, call in calls.items()}, rounds)


def release_graphs() -> None:
    """The memory of dead graphs is freed only on request, and asking after every case is slow."""
    if torch.cuda.memory_reserved() > 32 << 30:
        torch.cuda.empty_cache()


def host_time(call: Call, count: int) -> float:
    """The median time for which an eager call holds the host."""
    samples = []
    for index in range(15):
        start = time.perf_counter()
        call(index % count)
        samples.append(1e6 * (time.perf_counter() - start))
    return median(samples)
