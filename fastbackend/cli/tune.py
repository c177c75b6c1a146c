"""`fastbackend tune`."""

import json
from argparse import Namespace
from dataclasses import asdict
from pathlib import Path
from statistics import geometric_mean
from typing import Any

import torch

from fastbackend.bench.gemm_case import GemmCase
from fastbackend.bench.gemm_inputs import WEIGHT_STD
from fastbackend.bench.pool import Pool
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
from fastbackend.ops.tuning import merge_table, user_table_path
from fastbackend.tune.tuner import TOKENS, Trial, operands_of, ranges, tune_case, tuning_sizes


def add_parser(subparsers: Any) -> None:
    parser = subparsers.add_parser("tune", help="measure the GEMM configs for a model's layers and keep the fastest")
    add_layer_arguments(parser, TOKENS)
    parser.add_argument(
        "--candidates", type=positive, default=12, metavar="COUNT",
        help="how many of the cost model's best configs to measure at each size (default: %(default)s)",
    )  # fmt: skip
    parser.add_argument(
        "-o", "--output", type=Path, metavar="FILE", help="the table to merge into (default: the one serving reads)"
    )
    parser.add_argument("--json", type=output_file, metavar="FILE", help="write every measurement here")
    parser.set_defaults(run=_tune)


def _tune(args: Namespace) -> None:
    chosen = layers(args)
    variants = {shape: variant for _, shape, variant in chosen}
    sizes = tuning_sizes([(name, shape) for name, shape, _ in chosen], args.m or TOKENS)
    if not sizes:
        raise ValueError("name a MODEL or --shapes to tune")
    gpu = require_gpu()
    path = args.output or user_table_path(gpu)
    require_distinct({"the table": path, "--json": args.json})
    require_distinct({"the table that serving reads": user_table_path(gpu), "--json": args.json})
    merge_table(path, gpu, {})  # a table that cannot be written must fail before the measuring
    sm_count = torch.cuda.get_device_properties().multi_processor_count
    pool = Pool(WEIGHT_STD)
    measured: dict[GemmCase, list[Trial]] = {}
    try:
        with progress_bar() as progress:
            task = progress.add_task("", total=sum(map(len, sizes.values())))
            for shape, tokens in sizes.items():
                winners, gains = {}, []
                for m in tokens:
                    case = GemmCase(m, shape, variants[shape])
                    progress.update(task, description=str(case), completed=len(measured), refresh=True)
                    configs = candidates(m, operands_of(case, pool), sm_count)[: args.candidates]
                    winner, measured[case] = tune_case(case, configs, pool)
                    if winner:
                        winners[m] = winner.config
                        gains.append(_gain(winner, measured[case][0]))
                merge_table(path, gpu, {shape: ranges(winners)})
                if gains:
                    print(f"{shape}: {geometric_mean(gains):.3f}x the cost model's choices, {max(gains):.3f}x at most")
    finally:
        if args.json:
            _write_measurements(args.json, gpu, sm_count, measured)
    print(f"Wrote {path}")
    failed = [f"{case}, {t.config}: {t.error}" for case, trials in measured.items() for t in trials if t.error]
    if failed:
        raise RuntimeError(f"{len(failed)} configs failed and were left out. The first was {failed[0]}")


def _gain(winner: Trial, predicted: Trial) -> float:
    # The winner was picked for a low first time, so the second round's times are the fairer ones.
    for before, after in (predicted.final_us, winner.final_us), (predicted.us, winner.us):
        if before and after and not predicted.error:
            return before / after
    return 1


def _write_measurements(path: Path, gpu: str, sm_count: int, measured: dict[GemmCase, list[Trial]]) -> None:
    rows = [
        {"m": case.m, **case.shape._asdict(), "fp8": case.shape.fp8, "rank": rank}
        | asdict(trial)
        | {"config": trial.config._asdict()}
        for case, trials in measured.items()
        for rank, trial in enumerate(trials)
    ]
    path.write_text(json.dumps({"gpu": gpu, "sm_count": sm_count, "measurements": rows}) + "\n")
