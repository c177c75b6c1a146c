"""A benchmark's results as tables and as JSON."""

import json
from collections import defaultdict
from dataclasses import asdict, dataclass, field
from pathlib import Path
from statistics import geometric_mean
from typing import NamedTuple

import torch
from rich import box
from rich.console import Console
from rich.table import Column, Table

from fastbackend.bench.measure import OURS, Measurement, Result
from fastbackend.bench.roofs import Roofs


class Summary(NamedTuple):
    group: str
    peer: str
    cases: int
    mean: float  # geometric
    worst: float
    worst_case: str


def number(value: float | None, form: str = ".1f") -> str:
    return "-" if value is None else format(value, form)


def _time(measurement: Measurement) -> str:
    if measurement.us is None:
        return "absent"
    return f"[red]wrong[/] {measurement.us:.1f}" if measurement.error else f"{measurement.us:.1f}"


def plain_table(labels: list[str], figures: list[str]) -> Table:
    columns = (Column(header, justify="right") for header in figures)
    return Table(
        *(Column(label, overflow="fold") for label in labels), *columns, box=box.SIMPLE_HEAD, padding=(0, 1, 0, 0)
    )


@dataclass
class Report:
    title: str
    gpu: str
    roofs: Roofs
    results: list[Result] = field(default_factory=list)

    @property
    def peers(self) -> list[str]:
        return [name for name in self.results[0].measurements if name != OURS]

    def summaries(self) -> list[Summary]:
        ratios = defaultdict(list)
        for result in self.results:
            for peer in self.peers:
                if ratio := result.ratio(peer):
                    ratios[result.group, peer].append((ratio, result.case))
        return [
            Summary(group, peer, len(pairs), geometric_mean(ratio for ratio, _ in pairs), *min(pairs))
            for (group, peer), pairs in ratios.items()
        ]

    def _cases_table(self) -> Table:
        planners = [name for name in (OURS, *self.peers) if any(r.measurements[name].plan_us for r in self.results)]
        against = [header for peer in self.peers for header in (peer, "ratio")]
        plans = ["plan" if name == OURS else f"{name} plan" for name in planners]
        table = plain_table(["case"], ["ours", "rate", "of roof", *against, "host", *plans])
        for result in self.results:
            ours = result.measurements[OURS]
            row = [result.case, _time(ours), "-", "-"]
            if ours.us:
                work = result.flops, result.traffic, ours.us
                row[2:] = self.roofs.rate(*work), f"{self.roofs.share(*work):.0%}"
            for peer in self.peers:
                row += _time(result.measurements[peer]), number(result.ratio(peer), ".3f")
            row += number(ours.host_us), *(number(result.measurements[name].plan_us) for name in planners)
            table.add_row(*row)
        return table

    def print(self, console: Console) -> None:
        console.print(
            f"{self.title} on {self.gpu}. Roofs: {self.roofs.tflops:.0f} TFLOP/s, {self.roofs.gbps:.0f} GB/s."
        )
        console.print(
            "Times are us a call, and host is the cost of an eager one. A ratio is the peer's time over ours."
        )
        console.print(self._cases_table())
        if summaries := self.summaries():
            table = plain_table(["group", "peer"], ["cases", "geometric mean", "worst", "worst case"])
            for group, peer, cases, mean, worst, worst_case in summaries:
                table.add_row(group, peer, str(cases), f"{mean:.3f}", f"{worst:.3f}", worst_case)
            console.print(table)
        errors = defaultdict(list)
        for result in self.results:
            for name, measurement in result.measurements.items():
                if measurement.error:
                    errors[name, measurement.error].append(result.case)
        for (name, error), failed in errors.items():
            where = "every case" if len(failed) == len(self.results) > 1 else ", ".join(failed)
            console.print(f"{name} on {where}: {error}", markup=False, soft_wrap=True)

    def print_worst(self, console: Console, count: int = 8) -> None:
        """Over all groups."""
        for peer in self.peers:
            ratios = sorted((ratio, result.case) for result in self.results if (ratio := result.ratio(peer)))
            if ratios:
                mean = geometric_mean(ratio for ratio, _ in ratios)
                console.print(f"Against {peer}, the geometric mean of {len(ratios)} cases is {mean:.3f}. The worst:")
                for ratio, case in ratios[:count]:
                    console.print(f"  {ratio:.3f}  {case}", markup=False, emoji=False)

    def write_json(self, path: Path) -> None:
        document = {
            "title": self.title,
            "gpu": self.gpu,
            "torch": torch.__version__,
            "roofs": self.roofs._asdict(),
            "groups": [summary._asdict() for summary in self.summaries()],
            "cases": [
                asdict(result) | {"ratios": {peer: result.ratio(peer) for peer in self.peers}}
                for result in self.results
            ],
        }
        path.write_text(json.dumps(document, indent=1) + "\n")
