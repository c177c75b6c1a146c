"""The serving workloads, and the figures made from timing them."""

import math
import random
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from statistics import median


@dataclass(frozen=True)
class Workload:
    """Requests that arrive together. Their lengths are drawn uniformly from the two inclusive ranges."""

    requests: int
    input_range: tuple[int, int]
    output_range: tuple[int, int]
    shared: int = 0  # tokens that every prompt begins with, before those of `input_range`

    def __str__(self) -> str:
        spans = (f"{low}-{high}" if low < high else str(low) for low, high in (self.input_range, self.output_range))
        return f"{self.requests} x {f'{self.shared}+' if self.shared else ''}{'/'.join(spans)}"

    def lengths(self) -> list[tuple[int, int]]:
        """Input and output tokens of each request, the same on every call."""
        draw = random.Random(0).randint
        return [(self.shared + draw(*self.input_range), draw(*self.output_range)) for _ in range(self.requests)]

    def prompts(self, vocabulary_size: int, seed: str) -> list[list[int]]:
        """Random tokens. A prefix cache holds nothing of them from a run with another seed."""
        vocabulary, draw = range(vocabulary_size), random.Random(seed).choices
        prefix = draw(vocabulary, k=self.shared)
        return [prefix + draw(vocabulary, k=inputs - self.shared) for inputs, _ in self.lengths()]

    def cache_tokens(self) -> int:
        """What a KV cache must hold to run all requests at once."""
        return sum(map(sum, self.lengths())) - self.shared * (self.requests - 1)

    def shortened(self) -> "Workload":
        """An eighth of the output. Prefills keep their sizes and decode its widest batch, which engines compile for."""
        low, high = (math.ceil(tokens / 8) for tokens in self.output_range)
        return replace(self, output_range=(low, high))


WORKLOADS = {
    "single": Workload(1, (512, 512), (256, 256)),
    "chat": Workload(32, (1024, 1024), (256, 256)),
    "mixed": Workload(256, (128, 2048), (32, 256)),
    "prefill": Workload(8, (8192, 8192), (1, 1)),
    "long": Workload(4, (32000, 32000), (128, 128)),
    "agents": Workload(64, (256, 256), (256, 256), shared=8192),
}


@dataclass(frozen=True)
class Run:
    """One pass over a workload."""

    seconds: float
    arrivals: list[list[tuple[float, int]]]  # for each request: seconds since the start, and the tokens that came then


@dataclass(frozen=True)
class Latency:
    median_ms: float
    p99_ms: float

    @classmethod
    def of(cls, seconds: Sequence[float]) -> "Latency | None":
        if not seconds:
            return None
        return cls(1e3 * median(seconds), 1e3 * sorted(seconds)[math.ceil(0.99 * len(seconds)) - 1])


@dataclass(frozen=True)
class Timing:
    seconds: float  # the median of `runs`
    runs: list[float]
    tokens_per_second: float  # input and output
    output_tokens_per_second: float
    first_token: Latency | None
    inter_token: Latency | None
    warm_up_seconds: float | None = None  # of the first run, which is not among `runs`

    @classmethod
    def of(cls, workload: Workload, runs: Sequence[Run], warm_up: Run | None = None) -> "Timing":
        seconds = median(run.seconds for run in runs)
        inputs, outputs = map(sum, zip(*workload.lengths(), strict=True))
        requests = [arrivals for run in runs for arrivals in run.arrivals]
        # Speculative decoding delivers several tokens at once, and they share the wait.
        gaps = [
            (now - before) / count
            for arrivals in requests
            for (before, _), (now, count) in pairwise(arrivals)
            for _ in range(count)
        ]
        return cls(
            seconds=seconds,
            runs=[run.seconds for run in runs],
            tokens_per_second=(inputs + outputs) / seconds,
            output_tokens_per_second=outputs / seconds,
            first_token=Latency.of([arrivals[0][0] for arrivals in requests]),
            inter_token=Latency.of(gaps),
            warm_up_seconds=warm_up.seconds if warm_up else None,
        )
