"""Times GEMM configs on random layers of common models, and appends them to a file for fit.py. Needs a Hopper GPU."""

import csv
import random
import time
from argparse import ArgumentParser
from pathlib import Path

import torch

from fastbackend.bench.gemm import WEIGHT_STD, GemmCase
from fastbackend.bench.pool import Pool
from fastbackend.bench.shapes import Shape
from fastbackend.ops.gemm_config import FORMATS, GemmConfig, Operands, candidates
from fastbackend.tune.tuner import tune_case

# The hidden size, the rows of QKV, the K of the output projection, and the MLP's width.
MODELS = [
    (1024, 4096, 2048, 3072), (1536, 2048, 1536, 8960), (2048, 3072, 2048, 8192), (2048, 4096, 2048, 6144),
    (2560, 6144, 4096, 9728), (3072, 5120, 3072, 8192), (3584, 4608, 3584, 18944), (3840, 8192, 4096, 15360),
    (4096, 6144, 4096, 12288), (4096, 6144, 4096, 14336), (5120, 6144, 4096, 32768), (5120, 7168, 5120, 17408),
    (5120, 10240, 8192, 25600), (5376, 8192, 4096, 21504), (7168, 2176, 16384, 18432), (8192, 10240, 8192, 28672),
]  # fmt: skip


def random_case(rng: random.Random, weights: str) -> GemmCase:
    hidden, qkv, attended, mlp = rng.choice(MODELS)
    tp = rng.choice([1, 1, 1, 2, 4, 8]) if hidden >= 4096 else 1
    layers = [(qkv // tp, hidden, False), (hidden, attended // tp, False), (2 * mlp // tp, hidden, True)]
    n, k, gated = rng.choice([*layers, (hidden, mlp // tp, False)])
    if n % (256 if gated else 128) or k % 128:  # the engines refuse to cut a block of scales
        return random_case(rng, weights)
    return GemmCase(int(2 ** rng.uniform(2, 13)), Shape(n, k, gated, weights))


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
            case = random_case(rng, rng.choice(args.weights))
            if args.shapes:
                case = case._replace(shape=rng.choice(args.shapes)._replace(weights=case.shape.weights))
            n, k, gated, weights = case.shape
            ranked = candidates(case.m, Operands(FORMATS[weights], n, k), sm_count)
            for trial in tune_case(case, varied(ranked, 24 if case.m < 1500 else 12, rng), pool)[1]:
                if trial.error or trial.us is None:
                    raise RuntimeError(f"{case}, {trial.config}: {trial.error}")
                writer.writerow([weights, case.m, n, k, int(gated), *trial.config, round(trial.us, 2)])


if __name__ == "__main__":
    main()
