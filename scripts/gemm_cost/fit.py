"""Fits the GEMM's cost model to h100.csv, and writes csrc/gemm/fitted.h. Needs SciPy, and no GPU."""

import csv
import re
from argparse import ArgumentParser
from pathlib import Path

import numpy as np
import torch
from scipy.optimize import least_squares

from fastbackend.ops.gemm_config import FORMATS, GemmConfig, Kind, Operands
from fastbackend.ops.library import entry_point

HERE = Path(__file__).parent
GEMM = HERE.parents[1] / "csrc" / "gemm"
SM_COUNT = 132
PULL = 0.1  # of each constant towards its value in cost.h
LEVEL = 0.3  # what an error that all configs of a case share counts for, beside one that changes their order


def starting_values(struct: str) -> dict[str, float]:
    body = (GEMM / "cost.h").read_text().partition(f"struct {struct} {{")[2].partition("};")[0]
    return {name: float(value) for name, value in re.findall(r"^  double (\w+) = ([\d.e]+);", body, re.MULTILINE)}


def launch_of(row: dict[str, str]) -> list[int]:
    operands = Operands(FORMATS[row["weights"]], int(row["n"]), int(row["k"]))
    return [int(row["m"]), *operands, *(int(row[field]) for field in GemmConfig._fields)]


class Measurements:
    def __init__(self, rows: list[dict[str, str]]) -> None:
        self.weights = np.array([row["weights"] for row in rows])
        self.log_us = np.log([float(row["us"]) for row in rows])
        self.launches = torch.tensor([launch_of(row) for row in rows])
        # Only times that were taken in turn compare well, and those are adjacent.
        keys = [[row[field] for field in ("weights", "m", "n", "k", "gated")] for row in rows]
        self.case = np.cumsum([index > 0 and key != keys[index - 1] for index, key in enumerate(keys)])
        self.starts = np.flatnonzero(np.diff(self.case, prepend=-1))
        self.loss = self.log_us - np.minimum.reduceat(self.log_us, self.starts)[self.case]

    def estimate(self, constants: np.ndarray) -> np.ndarray:
        us = torch.empty(len(self.launches), dtype=torch.float64)
        entry_point("gemm_estimate")(torch.from_numpy(constants), self.launches, SM_COUNT, us)
        return np.log(us.numpy())

    def residuals(self, constants: np.ndarray) -> np.ndarray:
        """A slow config's estimate may be rough, as long as it stays behind the fastest."""
        error, weight = self.estimate(constants) - self.log_us, 1 / (1 + 5 * self.loss)
        level = np.bincount(self.case, weight * error) / np.bincount(self.case, weight)
        error -= level[self.case]
        return np.concatenate([weight * error + np.minimum(0, error + self.loss / 2), LEVEL * level])

    def report(self, label: str, constants: np.ndarray) -> None:
        choices = np.lexsort((self.estimate(constants), self.case))[self.starts]
        for weights in dict.fromkeys(self.weights):
            loss = np.expm1(self.loss[choices][self.weights[choices] == weights])
            print(f"{label}, {weights}: {len(loss)} cases lose {loss.mean():.1%} on average, {loss.max():.0%} at worst")


def fit(measurements: Measurements, start: np.ndarray) -> np.ndarray:
    def residuals(logs: np.ndarray) -> np.ndarray:
        return np.concatenate([measurements.residuals(start * np.exp(logs)), PULL * logs])

    found = least_squares(residuals, np.zeros(len(start)), loss="soft_l1", f_scale=0.05, ftol=1e-3)
    return np.array([float(f"{value:.3g}") for value in start * np.exp(found.x)])


def definition(model: str, names: list[str], pace_names: list[str], constants: np.ndarray) -> str:
    lines = [f"    .{name} = {value:g}," for name, value in zip(names, constants, strict=False)]
    paces = constants[len(names) :].reshape(-1, len(pace_names))
    lines += [
        "    .paces = {",
        *(f"        {{{', '.join(f'{value:g}' for value in pace)}}}," for pace in paces),
        "    },",
    ]
    return "\n".join([f"constexpr CostModel {model} = {{", *lines, "};\n"])


def header(definitions: list[str]) -> str:
    return (
        '// Written by scripts/gemm_cost/fit.py.\n#pragma once\n\n#include "gemm/cost.h"\n\n'
        "namespace fastbackend::gemm {\n\n// clang-format off\n"
        + "\n".join(definitions)
        + "// clang-format on\n\n}  // namespace fastbackend::gemm\n"
    )


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument(
        "--hold-out", action="store_true", help="fit to half of the shapes, and only report on the rest"
    )
    hold_out = parser.parse_args().hold_out
    with (HERE / "h100.csv").open() as file:
        all_rows = list(csv.DictReader(file))
    model, pace = starting_values("CostModel"), starting_values("Pace")
    start = np.array([*model.values(), *list(pace.values()) * len(entry_point("gemm_format_sizes")())])
    definitions = []
    # Packed weights load and wait so differently that they have a model of their own.
    for name, packed in ("kFitted", False), ("kFittedPacked", True):
        rows = [row for row in all_rows if (FORMATS[row["weights"]] >= Kind.LOSSLESS) == packed]
        if hold_out:
            half = set(sorted({(row["n"], row["k"]) for row in rows})[::2])
            seen, unseen = ([row for row in rows if ((row["n"], row["k"]) in half) == side] for side in (True, False))
            Measurements(unseen).report("Held out", fit(Measurements(seen), start))
            continue
        measurements = Measurements(rows)
        constants = fit(measurements, start)
        measurements.report("Fitted", constants)
        definitions.append(definition(name, list(model), list(pace), constants))
    if definitions:
        (GEMM / "fitted.h").write_text(header(definitions))


if __name__ == "__main__":
    main()
