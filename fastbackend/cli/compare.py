"""`fastbackend compare MODEL`: a stock engine against the same engine with fastbackend."""

import argparse
import math
import tempfile
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, Progress, TimeElapsedColumn

from fastbackend.bench.models import resolve_model, shape_names
from fastbackend.cli.common import json_object, output_file, positive, require_gpu, stdout
from fastbackend.compare.comparison import Comparison, Settings
from fastbackend.compare.engine import EXPERTS_PARTS, OURS, PARTS, STOCK, has_experts
from fastbackend.compare.report import print_report, write_chart
from fastbackend.compare.serving import RUN_SECONDS, Serving
from fastbackend.compare.serving_report import print_serving_report
from fastbackend.compare.workloads import WORKLOADS
from fastbackend.engines.support import ENGINE_NAMES

_CHART_SUFFIXES = (".png", ".svg", ".pdf")
_SERVED_WORKLOAD = "mixed"


def _above_zero(text: str) -> float:
    with suppress(ValueError):
        if 0 < float(text) < math.inf:
            return float(text)
    raise argparse.ArgumentTypeError(f"must be a number above 0, got {text!r}")


def add_parser(subparsers: Any) -> None:
    summary = "time vLLM or SGLang with and without fastbackend on the same model"
    parser = subparsers.add_parser("compare", help=summary, description=summary)
    add = parser.add_argument
    add("model", metavar="MODEL", help=f"a folder, a Hub id, or a shape with dummy weights: {', '.join(shape_names())}")
    add("--engine", choices=ENGINE_NAMES, default=Settings.engine, help="default: %(default)s")
    sizes = ", ".join(f"{name} ({workload})" for name, workload in WORKLOADS.items())
    names: dict[str, Any] = {"nargs": "+", "choices": WORKLOADS, "metavar": "NAME"}
    add("--workloads", **names, help=f"default: all of {sizes}, or with --request-rate only {_SERVED_WORKLOAD}")
    add(
        "--request-rate",
        type=_above_zero,
        metavar="RATE",
        help="run `vllm serve` under `vllm bench serve`, at this many requests a second and with no warm-up",
    )
    add("--requests", type=positive, metavar="N", help=f"of a run at that rate (default: those of {RUN_SECONDS} s)")
    add(
        "--repeats",
        type=positive,
        default=Settings.repeats,
        metavar="N",
        help="timed runs (default: %(default)s)",
    )
    add("--short-warm-up", action="store_true", help="warm each workload up with an eighth of its output tokens")
    add("--pack", action="store_true", help="give fastbackend losslessly packed weights, as FASTBACKEND_PACK=1 does")
    add("--parts", action="store_true", help="also time attention alone, and attention with the linear layers")
    add(
        "--kv-cache-gib",
        type=_above_zero,
        metavar="GIB",
        help="fix the KV cache and start the engines side by side (default: one after another, at their own size)",
    )
    add("--together", type=positive, metavar="N", help="with --kv-cache-gib: engines at a time (default: all)")
    add("--engine-args", type=json_object, default={}, metavar="JSON", help="more arguments for the engine")
    add("--json", type=output_file, metavar="FILE", help="write the results, and keep them current during the run")
    add("--chart", type=output_file, metavar="FILE", help=f"draw the speed-ups ({', '.join(_CHART_SUFFIXES)})")
    add("--profile", **names, default=[], help="write a kernel table and timeline of these workloads for each engine")
    add("--output", type=Path, metavar="DIR", help="where logs and profiles go (default: a new temporary folder)")
    add(
        "--timeout",
        type=_above_zero,
        default=Settings.timeout,
        metavar="SECONDS",
        help="limit for an engine's start and for each run (default: %(default)s)",
    )
    parser.set_defaults(run=run)


def _check_options(options: argparse.Namespace) -> None:
    """Refuse now what would otherwise fail after minutes of timing."""
    if options.requests and not options.request_rate:
        raise ValueError("--requests needs --request-rate")
    offline = {
        "--engine sglang": options.engine != "vllm",
        "--short-warm-up": options.short_warm_up,
        "--profile": options.profile,
        "--chart": options.chart,
        "lora_path in --engine-args": "lora_path" in options.engine_args,
    }
    if options.request_rate and (given := [name for name, value in offline.items() if value]):
        raise ValueError(f"--request-rate does not go with {' or '.join(given)}")
    if options.together and options.kv_cache_gib is None:
        raise ValueError("--together needs --kv-cache-gib: at its own cache size, one engine fills the GPU")
    if extra := [name for name in options.profile if name not in options.workloads]:
        raise ValueError(f"--profile: {', '.join(extra)} is not among --workloads")
    if options.chart and options.chart.suffix not in _CHART_SUFFIXES:
        raise ValueError(f"--chart: {options.chart} must end in one of {', '.join(_CHART_SUFFIXES)}")
    if options.chart and not find_spec("matplotlib"):
        raise RuntimeError("--chart needs matplotlib: pip install 'fastbackend[plot]'")


def run(options: argparse.Namespace) -> None:
    model = resolve_model(options.model)
    options.workloads = options.workloads or ([_SERVED_WORKLOAD] if options.request_rate else list(WORKLOADS))
    _check_options(options)
    require_gpu()
    if not find_spec(engine := options.engine):
        raise RuntimeError(f"this command needs {ENGINE_NAMES[engine]}: pip install 'fastbackend[{engine}]'")
    variants = [STOCK, OURS]
    if options.parts:
        variants += [*PARTS, *(EXPERTS_PARTS if has_experts(model) else ())]
    settings = Settings(
        model=model,
        workloads={name: WORKLOADS[name] for name in options.workloads},
        output=options.output or Path(tempfile.mkdtemp(prefix="fastbackend-compare-")),
        variants=variants,
        repeats=options.repeats,
        cache_gib=options.kv_cache_gib,
        together=options.together or (len(variants) if options.kv_cache_gib else 1),
        profiles=options.profile,
        engine_arguments=options.engine_args,
        timeout=options.timeout,
        engine=engine,
        short_warm_up=options.short_warm_up,
        pack=options.pack,
    )
    if options.request_rate:
        serving = Serving(settings, options.request_rate, options.requests)
        _measure(serving, options.json)
        print_serving_report(serving, stdout())
        _raise_failures(serving)
        return
    comparison = Comparison(settings)
    _measure(comparison, options.json)
    print_report(comparison, stdout())
    if options.chart and comparison.sides[STOCK].timings:
        write_chart(comparison, options.chart)
    _raise_failures(comparison)
    if not comparison.sides[STOCK].timings:
        raise ValueError("--workloads: none of them fits the model's context")


def _stderr() -> Console:
    return Console(stderr=True, markup=False, highlight=False, soft_wrap=True)


def _measure(comparison: Comparison | Serving, json: Path | None) -> None:
    status = _stderr()
    status.print(f"Logs and profiles go to {comparison.settings.output}")
    columns = BarColumn(), TimeElapsedColumn(), "{task.description}"
    with Progress(*columns, console=status, transient=True, disable=not status.is_terminal) as progress:
        task = progress.add_task("", total=1)

        def on_step(doing: str, done: float) -> None:
            progress.update(task, description=doing, completed=done)
            if progress.disable:
                status.print(f"{progress.tasks[0].elapsed:4.0f} s  {done:4.0%}  {doing}")
            if json:
                comparison.write_json(json)

        comparison.run(on_step)
    if json:
        comparison.write_json(json)


def _raise_failures(comparison: Comparison | Serving) -> None:
    failed = {variant: side for variant, side in comparison.sides.items() if side.error}
    for variant, side in failed.items():
        _stderr().print(f"\nThe end of the log of {variant}:\n{side.log_tail}")
    if failed:
        raise RuntimeError("; ".join(f"{variant} {side.error}" for variant, side in failed.items()))
