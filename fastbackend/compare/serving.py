"""Loads a stock vLLM server and one with fastbackend alike: at a fixed rate of requests, from their first on."""

import json
import math
import re
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from itertools import product
from pathlib import Path
from statistics import median

from fastbackend.compare.comparison import Settings
from fastbackend.compare.engine import OURS, STOCK, model_arguments, variant_environment
from fastbackend.compare.server import LATENCIES, Server, write_tokenizer
from fastbackend.compare.turns import OnStep, Step, take_turns

_FORMAT = 1
RUN_SECONDS = 20
FIGURES = (
    "request_throughput", "output_throughput", "total_token_throughput",
    *(f"{statistic}_{latency}_ms" for latency in LATENCIES for statistic in ("median", "p99")),
)  # fmt: skip
_START_UP_LINE = re.compile(r"fastbackend took: .*")

Figures = dict[str, float]  # by the names in FIGURES, which are the client's


@dataclass
class ServedSide:
    """What one variant has given so far."""

    start_up_line: str | None = None
    runs: dict[str, list[Figures]] = field(default_factory=dict)  # of each workload
    error: str | None = None
    log_tail: str | None = None

    def medians(self, workload: str) -> Figures | None:
        runs = self.runs.get(workload)
        return {name: median(run[name] for run in runs) for name in FIGURES} if runs else None


class Serving:
    """`run` fills `sides`. A server that fails keeps the results it had, and the others go on."""

    def __init__(self, settings: Settings, rate: float, requests: int | None = None) -> None:
        self.settings, self.rate = settings, rate
        count = requests or math.ceil(rate * RUN_SECONDS)
        self.workloads = {name: replace(workload, requests=count) for name, workload in settings.workloads.items()}
        self.sides = {variant: ServedSide() for variant in settings.variants}
        self.arguments = model_arguments(settings.model, settings.cache_gib, "vllm")
        self._tokenizer = settings.output / "tokenizer"
        if self.arguments.pop("skip_tokenizer_init", False):
            self.arguments["tokenizer"] = str(self._tokenizer)
        self.arguments |= settings.engine_arguments

    def gains(self, variant: str, workload: str) -> Figures | None:
        """Of the medians over stock's. Above 1 is better, for rates and latencies alike."""
        stock, ours = (self.sides[side].medians(workload) for side in (STOCK, variant))
        if not stock or not ours:
            return None
        ratios = {name: ours[name] / stock[name] for name in FIGURES if ours[name] and stock[name]}
        return {name: 1 / ratio if name.endswith("_ms") else ratio for name, ratio in ratios.items()}

    def write_json(self, path: Path) -> None:
        sides = {
            variant: asdict(side)
            | {"medians": {name: side.medians(name) for name in side.runs}}
            | {"gains": {name: self.gains(variant, name) for name in side.runs}}
            for variant, side in self.sides.items()
        }
        report = {
            "format": _FORMAT,
            "model": self.settings.model.name,
            "engine_arguments": self.arguments,
            "request_rate": self.rate,
            "workloads": {name: asdict(workload) for name, workload in self.workloads.items()},
            "sides": sides,
        }
        path.write_text(json.dumps(report, indent=2) + "\n")

    def run(self, on_step: OnStep = lambda doing, done: None) -> None:
        settings = self.settings
        settings.output.mkdir(parents=True, exist_ok=True)
        if self.arguments.get("tokenizer") == str(self._tokenizer):
            write_tokenizer(settings.model, self._tokenizer)
        steps: list[Step] = [("starting", self._await)]
        for name, number in product(self.workloads, range(1, settings.repeats + 1)):
            # The seed gives prompts and arrivals that are new for each run, and the same for every server.
            steps.append((f"{name}, run {number}", partial(self._load, name, number, len(steps))))
        take_turns(self.sides, settings.together, self._start, steps, on_step)

    def _start(self, variant: str) -> Server:
        settings = self.settings
        environment = variant_environment(variant, settings.pack)
        return Server(self.arguments, environment, settings.output / f"{variant}.log", settings.timeout)

    def _await(self, variant: str, server: Server) -> None:
        server.wait()
        found = _START_UP_LINE.search(server.child.log.read_text(errors="replace"))
        line = self.sides[variant].start_up_line = found[0] if found else None
        took = line is not None and not line.startswith("fastbackend took: nothing")
        # An engine only logs a plugin that fails to import, and stock compared with itself would look plausible.
        if variant != STOCK and not took:
            raise server.child.fail(f"gave fastbackend no layers: {line or 'its log has no start-up line'}")
        if variant == STOCK and took:
            raise server.child.fail("gave fastbackend layers: the engine arguments must not choose the backend")
        if variant == OURS and self.settings.pack and not re.search(r"packed (\w+ )?x\d", line or ""):
            raise server.child.fail("packed no weights: its start-up line says why")

    def _load(self, name: str, number: int, seed: int, variant: str, server: Server) -> None:
        result = self.settings.output / f"{variant}.{name}.{number}.json"
        figures = server.run(self.workloads[name], self.rate, seed, result)
        self.sides[variant].runs.setdefault(name, []).append({figure: figures[figure] for figure in FIGURES})
