"""`fastbackend tune`."""

import json
from argparse import Namespace
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict
from functools import partial
from pathlib import Path
from statistics import geometric_mean
from typing import Any, NamedTuple

import torch

from fastbackend.bench.experts_inputs import ExpertsCase, ExpertsInputs, Layers, LayerShape
from fastbackend.bench.experts_shapes import experts_format, experts_shape
from fastbackend.bench.gemm_case import GemmCase
from fastbackend.bench.gemm_inputs import WEIGHT_STD
from fastbackend.bench.pool import Pool
from fastbackend.bench.search import Trial
from fastbackend.cli.common import (
    add_layer_arguments,
    layers,
    output_file,
    positive,
    progress_bar,
    require_distinct,
    require_gpu,
)
from fastbackend.ops.gemm_config import candidates
from fastbackend.ops.tuning import ExpertsKey, Key, Range, merge_table, user_table_path
from fastbackend.tune.experts import EXPERTS_TOKENS, SKEW, pair_ranges, tune_experts
from fastbackend.tune.tuner import TOKENS, operands_of, ranges, tune_case, tuning_sizes


class _Entry(NamedTuple):
    """What to measure for one entry of the table."""

    key: Key
    cases: Mapping[int, GemmCase | ExpertsCase]  # by their tokens
    trusted: Callable[[dict[int, Any]], list[Range]]  # given each size's winner


def add_parser(subparsers: Any) -> None:
    parser = subparsers.add_parser("tune", help="measure the configs for a model's layers and keep the fastest")
    add_layer_arguments(parser, TOKENS)
    parser.add_argument(
        "--layers", nargs="+", default=[], metavar="H/I/E/k",
        help="layers of experts, as one GPU holds them: hidden size, an expert's inner size, experts, "
        "and how many a token takes",
    )  # fmt: skip
    parser.add_argument(
        "--candidates", type=positive, default=12, metavar="COUNT",
        help="how many of the cost model's best configs to measure at each size (default: %(default)s)",
    )  # fmt: skip
    parser.add_argument(
        "-o", "--output", type=Path, metavar="FILE", help="the table to merge into (default: the one serving reads)"
    )
    parser.add_argument("--json", type=output_file, metavar="FILE", help="write every measurement here")
    parser.set_defaults(run=_tune)


def _gemm_entries(args: Namespace) -> list[_Entry]:
    chosen = layers(args)
    variants = {shape: variant for _, shape, variant in chosen}
    sizes = tuning_sizes([(name, shape) for name, shape, _ in chosen], args.m or TOKENS)
    return [_Entry(shape, {m: GemmCase(m, shape, variants[shape]) for m in sizes[shape]}, ranges) for shape in sizes]


def _experts_entries(args: Namespace) -> list[_Entry]:
    """`--layers` are in the first model's format."""
    found = [(experts_shape(model, tp), model) for model in args.models for tp in args.tp or [1]]
    found += [(LayerShape.parse(text), next(iter(args.models), None)) for text in args.layers]
    chosen: list[tuple[LayerShape, str]] = []
    for shape, model in found:
        if shape is not None:
            weights = args.weights or (experts_format(model) if model else "bf16")
            # Experts with one scale each run on the kernels for blocks.
            chosen += [(shape, name) for name in (("fp8", "fp8-block") if weights == "fp8" else (weights,))]
    return [
        _Entry(
            ExpertsKey(shape.experts, shape.hidden, shape.inner, weights),
            {m: ExpertsCase(shape, m, weights, SKEW) for m in sorted(args.m or EXPERTS_TOKENS)},
            partial(pair_ranges, k=shape.k),
        )
        for shape, weights in dict.fromkeys(chosen)
    ]


def _tune(args: Namespace) -> None:
    entries = _gemm_entries(args) + _experts_entries(args)
    if not entries:
        raise ValueError("name a MODEL or --shapes to tune, or --layers of experts")
    gpu = require_gpu()
    path = args.output or user_table_path(gpu)
    require_distinct({"the table": path, "--json": args.json})
    require_distinct({"the table that serving reads": user_table_path(gpu), "--json": args.json})
    merge_table(path, gpu, {})  # a table that cannot be written must fail before the measuring
    sm_count = torch.cuda.get_device_properties().multi_processor_count
    pool, stacks = Pool(WEIGHT_STD), Layers()

    def measure(case: GemmCase | ExpertsCase) -> tuple[Trial[Any] | None, Sequence[Trial[Any]]]:
        if isinstance(case, GemmCase):
            return tune_case(case, candidates(case.m, operands_of(case, pool), sm_count)[: args.candidates], pool)
        torch.cuda.empty_cache()  # The scratch memory of dead graphs is freed only on request.
        return tune_experts(ExpertsInputs(case, *stacks.of(case, pool)), sm_count, args.candidates)

    measured: dict[GemmCase | ExpertsCase, Sequence[Trial[Any]]] = {}
    try:
        with progress_bar() as progress:
            task = progress.add_task("", total=sum(len(entry.cases) for entry in entries))
            for key, cases, trusted in entries:
                winners, gains = {}, []
                for m, case in cases.items():
                    progress.update(task, description=str(case), completed=len(measured), refresh=True)
                    winner, measured[case] = measure(case)
                    if winner:
                        winners[m] = winner.config
                        gains.append(_gain(winner, measured[case][0]))
                merge_table(path, gpu, {key: trusted(winners)})
                if gains:
                    print(f"{key}: {geometric_mean(gains):.3f}x the cost model's choices, {max(gains):.3f}x at most")
    finally:
        if args.json:
            _write_measurements(args.json, gpu, sm_count, measured)
    print(f"Wrote {path}")
    failed = [f"{case}, {t.config}: {t.error}" for case, trials in measured.items() for t in trials if t.error]
    if failed:
        raise RuntimeError(f"{len(failed)} configs failed and were left out. The first was {failed[0]}")


def _gain(winner: Trial[Any], predicted: Trial[Any]) -> float:
    # The winner was picked for a low first time, so the second round's times are the fairer ones.
    for before, after in (predicted.final_us, winner.final_us), (predicted.us, winner.us):
        if before and after and not predicted.error:
            return before / after
    return 1


def _write_measurements(
    path: Path, gpu: str, sm_count: int, measured: Mapping[GemmCase | ExpertsCase, Sequence[Trial[Any]]]
) -> None:
    lists: dict[str, list[dict[str, Any]]] = {"measurements": [], "experts": []}
    for case, trials in measured.items():
        if isinstance(case, GemmCase):
            name, fields = "measurements", {"m": case.m, **case.shape._asdict(), "fp8": case.shape.fp8}
        else:
            name, fields = "experts", {"m": case.tokens, **case.shape._asdict(), "weights": case.weights}
        lists[name] += [
            fields | {"rank": rank} | asdict(trial) | {"config": trial.config._asdict()}
            for rank, trial in enumerate(trials)
        ]
    path.write_text(json.dumps({"gpu": gpu, "sm_count": sm_count} | lists) + "\n")
