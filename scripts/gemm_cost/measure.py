"""Times GEMM configs on random layers of common models, and appends them to a file for fit.py. Needs a Hopper GPU."""

import csv
import random
import time
from argparse import ArgumentParser
from pathlib import Path

import torch

from fastbackend.bench.gemm_case import GemmCase
from fastbackend.bench.gemm_draws import random_layer
from fastbackend.bench.gemm_inputs import WEIGHT_STD
from fastbackend.bench.pool import Pool
from fastbackend.bench.shapes import Shape
from fastbackend.ops.gemm_config import FORMATS, GemmConfig, candidates
from fastbackend.tune.tuner import operands_of, tune_case


def varied(ranked: list[GemmConfig], count: int, rng: random.Random) -> list[GemmConfig]:
    """The model's best, and then others from which it can learn where it is wrong."""
    chosen = ranked[: count // 2]
    for config in ranked:
        if len(chosen) < count * 3 // 4 and all(config[:2] != other[:2] for other in chosen):
            chosen.append(config)
    rest = [config for config in ranked[: 4 * count] if config not in chosen]
    return chosen + rng.sample(rest, min(len(rest), count - len(chosen)))


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path)
    parser.add_argument("--weights", nargs="+", choices=FORMATS, default=list(FORMATS))
    parser.add_argument(
        "--shapes", nargs="+", type=Shape.parse, metavar="NxK", help="in the place of the models' layers"
    )
    parser.add_argument("--seconds", type=float, default=60)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    rng, pool, end = random.Random(args.seed), Pool(WEIGHT_STD), time.monotonic() + args.seconds
    sm_count = torch.cuda.get_device_properties().multi_processor_count
    with args.file.open("a", buffering=1) as file:
        writer = csv.writer(file, lineterminator="\n")
        if not file.tell():
            writer.writerow(["weights", "m", "n", "k", "gated", *GemmConfig._fields, "us"])
        while time.monotonic() < end:
            shape = rng.choice(args.shapes) if args.shapes else random_layer(rng)
            case = GemmCase(int(2 ** rng.uniform(2, 13)), shape._replace(weights=rng.choice(args.weights)))
            n, k, gated, weights = case.shape
            ranked = candidates(case.m, operands_of(case, pool), sm_count)
            for trial in tune_case(case, varied(ranked, 24 if case.m < 1500 else 12, rng), pool)[1]:
                if trial.error or trial.us is None:
                    raise RuntimeError(f"{case}, {trial.config}: {trial.error}")
                writer.writerow([weights, case.m, n, k, int(gated), *trial.config, round(trial.us, 2)])


if __name__ == "__main__":
    main()
