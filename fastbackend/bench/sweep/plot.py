"""A sweep's ratios as a histogram, above a row of points for each kind of case. Needs the `plot` extra."""

from pathlib import Path
from random import Random

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator

from fastbackend.bench.sweep.report import Sweep
from fastbackend.bench.sweep.run import FLOOR, NEAR

_TICKS = 0.125, 0.25, 0.5, 0.7, FLOOR, 1, 1.2, 1.5, 2, 3, 5, 10, 20
_HISTOGRAM_INCHES = 2


def write_plot(sweep: Sweep, path: Path) -> None:
    kinds = {kind: [o.ratio for o in outcomes if o.ratio] for kind, outcomes in sweep.by_kind().items()}
    ratios = [ratio for row in kinds.values() for ratio in row]
    least, most = 0.95 * min([FLOOR, *ratios]), 1.05 * max([1.2, *ratios])
    inches = _HISTOGRAM_INCHES, 1 + 0.22 * len(kinds)
    figure = Figure(figsize=(9, sum(inches)), layout="constrained")
    histogram, rows = figure.subplots(2, height_ratios=inches, sharex=True)
    histogram.hist(ratios, np.geomspace(least, most, 80))
    histogram.set(ylabel="cases", xscale="log", xlim=(least, most))
    jitter = Random(0).uniform
    for place, row in enumerate(kinds.values()):
        colours = ["C3" if ratio < NEAR else "C0" for ratio in row]
        rows.scatter(row, [place + jitter(-0.3, 0.3) for _ in row], 6, colours, alpha=0.6, linewidths=0)
    rows.set_yticks(range(len(kinds)), list(kinds), fontsize="small")
    ticks = [tick for tick in _TICKS if least <= tick <= most]
    rows.set_xticks(ticks, [f"{tick:g}" for tick in ticks])
    rows.xaxis.set_minor_locator(NullLocator())
    rows.set(ylim=(len(kinds) - 0.5, -0.5), xlabel=f"stock's time over ours (dashed: {FLOOR} and {NEAR})")
    for axes in histogram, rows:
        for ratio in FLOOR, NEAR, 1:
            axes.axvline(ratio, color="black", linewidth=0.8, linestyle="-" if ratio == 1 else "--")
    figure.suptitle(sweep.title)
    figure.savefig(path, dpi=110)
