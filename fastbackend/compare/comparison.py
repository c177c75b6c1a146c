"""Times the same workloads on a stock engine and on the same engine with fastbackend."""

import json
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from fastbackend.bench.models import Model
from fastbackend.compare.accuracy import Agreement, Scored, sample_text
from fastbackend.compare.engine import (
    OURS,
    STOCK,
    Engine,
    has_experts,
    model_arguments,
    variant_arguments,
    variant_environment,
)
from fastbackend.compare.trace import write_profile
from fastbackend.compare.turns import OnStep, Step, take_turns
from fastbackend.compare.workloads import Run, Timing, Workload
from fastbackend.engines.parts import PACK

_FORMAT = 1
_FIRST_REQUEST = Workload(1, (16, 16), (2, 2))
_SCORED_PROMPTS, _SCORED_INPUT, _SCORED_OUTPUT = 8, 256, 32
_LOADED = {
    "vllm": re.compile(r"Model loading took (?P<gib>[\d.]+) GiB (?:memory )?and (?P<seconds>[\d.]+) seconds"),
    "sglang": re.compile(r"Load weight end\. elapsed=(?P<seconds>[\d.]+) s, .* mem usage=(?P<gib>-?[\d.]+) GB"),
}


@dataclass(frozen=True)
class Settings:
    model: Model
    workloads: Mapping[str, Workload]
    output: Path  # the folder for logs and profiles
    variants: Sequence[str] = (STOCK, OURS)  # stock comes first
    repeats: int = 3
    cache_gib: float | None = None  # None leaves the size to the engine, which then needs the GPU to itself
    together: int = 1  # engines that share the GPU
    profiles: Sequence[str] = ()  # names of workloads
    engine_arguments: Mapping[str, Any] = field(default_factory=dict)
    timeout: float = 900
    engine: str = "vllm"  # or "sglang"
    short_warm_up: bool = False
    pack: bool = False  # in every engine but stock


@dataclass
class Side:
    """What one variant has given so far."""

    disabled: str = ""  # its FASTBACKEND_DISABLE
    packed: bool = False  # whether it has FASTBACKEND_PACK=1
    engine: dict[str, Any] = field(default_factory=dict)  # from `Driver.describe`
    loading: dict[str, float] | None = None  # the weights' `gib` and `seconds` on one GPU, from the engine's log
    timings: dict[str, Timing] = field(default_factory=dict)
    agreement: Agreement | None = None  # with stock
    error: str | None = None
    log_tail: str | None = None


class Comparison:
    """`run` fills `sides`. An engine that fails keeps the results it had, and the others go on."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.sides = {variant: Side() for variant in settings.variants}
        self.arguments = model_arguments(settings.model, settings.cache_gib, settings.engine)
        self.arguments |= settings.engine_arguments
        self._runs: dict[tuple[str, str], list[Run]] = defaultdict(list)  # the warm-up comes first
        self._stock_scores: list[Scored] | None = None

    def speedup(self, variant: str, workload: str) -> float | None:
        stock, timing = (self.sides[side].timings.get(workload) for side in (STOCK, variant))
        return stock.seconds / timing.seconds if stock and timing else None

    def warm_up_speedup(self, variant: str, workload: str) -> float | None:
        """Lower than `speedup` if a variant compiles something on first use that stock does not."""
        stock, runs = (self._runs[side, workload] for side in (STOCK, variant))
        return stock[0].seconds / runs[0].seconds if stock and runs else None

    def fits(self, variant: str, workload: Workload) -> bool:
        """Whether the model's context holds each request. It does for an engine that never started."""
        context = self.sides[variant].engine.get("context_tokens")
        return context is None or max(map(sum, workload.lengths())) <= context

    def write_json(self, path: Path) -> None:
        sides = {variant: asdict(side) for variant, side in self.sides.items()}
        for variant, side in sides.items():
            for name, timing in side["timings"].items():
                timing["speedup"] = self.speedup(variant, name)
                timing["warm_up_speedup"] = self.warm_up_speedup(variant, name)
        report = {
            "format": _FORMAT,
            "model": self.settings.model.name,
            "engine_arguments": self.arguments,
            "short_warm_up": self.settings.short_warm_up,
            "workloads": {name: asdict(workload) for name, workload in self.settings.workloads.items()},
            "sides": sides,
        }
        path.write_text(json.dumps(report, indent=2) + "\n")

    def run(self, on_step: OnStep = lambda doing, done: None) -> None:
        self.settings.output.mkdir(parents=True, exist_ok=True)
        take_turns(self.sides, self.settings.together, self._start, list(self._steps()), on_step)

    def _steps(self) -> Iterator[Step]:
        yield "starting", self._describe
        for name in self.settings.workloads:
            for repeat in range(self.settings.repeats + 1):
                yield f"{name}, run {repeat}" if repeat else f"{name}, warm-up", partial(self._time, name)
        yield "log-probabilities", self._score
        for name in self.settings.profiles:
            yield f"{name}, profile", partial(self._profile, name)

    def _start(self, variant: str) -> Engine:
        settings = self.settings
        environment = variant_environment(variant, settings.pack)
        if variant != STOCK:
            self.sides[variant].disabled = environment.get("FASTBACKEND_DISABLE", "")
            self.sides[variant].packed = environment.get(PACK) == "1"
        arguments = self.arguments | variant_arguments(variant, settings.engine)
        return Engine(arguments, environment, self._log(variant), settings.timeout, settings.engine)

    def _log(self, variant: str) -> Path:
        return self.settings.output / f"{variant}.log"

    def _describe(self, variant: str, engine: Engine) -> None:
        if self.arguments.get("load_format") == "dummy" and has_experts(self.settings.model):
            engine.call("spread_routing")
        engine.call("run", _FIRST_REQUEST)
        facts = self.sides[variant].engine = engine.call("describe")
        # An engine only logs a plugin that fails to import, and stock compared with itself would look plausible.
        if variant != STOCK and not facts["launches"]:
            raise engine.fail("served a request without launching any of fastbackend's kernels")
        if variant == STOCK and facts["launches"]:
            raise engine.fail("launched fastbackend's kernels: the engine arguments must not choose the backend")
        if variant == OURS and self.settings.pack and "packed_gemm" not in facts["launches"]:
            raise engine.fail("packed no weights: its start-up line says why")
        if loaded := _LOADED[self.settings.engine].search(self._log(variant).read_text(errors="replace")):
            self.sides[variant].loading = {name: float(figure) for name, figure in loaded.groupdict().items()}

    def _time(self, name: str, variant: str, engine: Engine) -> None:
        workload, runs = self.settings.workloads[name], self._runs[variant, name]
        if self.fits(variant, workload):
            short = self.settings.short_warm_up and not runs
            runs.append(engine.call("run", workload.shortened() if short else workload, f"{name} {len(runs)}"))
        if timed := runs[1:]:
            self.sides[variant].timings[name] = Timing.of(workload, timed, warm_up=runs[0])

    def _score(self, variant: str, engine: Engine) -> None:
        tokens = engine.call("tokenize", sample_text())
        length = min(_SCORED_INPUT, self.sides[variant].engine["context_tokens"] - _SCORED_OUTPUT)
        prompts = [tokens[index * length :][:length] for index in range(_SCORED_PROMPTS)]
        scores = engine.call("score", prompts, [_SCORED_OUTPUT] * len(prompts), True)
        if variant == STOCK:
            self._stock_scores = scores
        elif self._stock_scores is not None:
            self.sides[variant].agreement = Agreement.of(self._stock_scores, scores)

    def _profile(self, name: str, variant: str, engine: Engine) -> None:
        workload = self.settings.workloads[name]
        if self.fits(variant, workload):
            _, kernels = engine.call("trace", "run", workload, f"{name} profile")
            write_profile(kernels, self.settings.output / f"{variant}.{name}")
