"""A sweep's results, and how they are printed."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import geometric_mean
from typing import Any, NamedTuple

from rich.console import Console

from fastbackend.bench.report import number, plain_table
from fastbackend.bench.sweep.run import FLOOR, NEAR, Outcome

LEAST_RATIOS, _SHARE_NEAR = 1500, 0.99
_WORST, _LISTED = 20, 20


class Spread(NamedTuple):
    cases: int
    mean: float  # geometric
    worst: float
    under_near: int
    under_floor: int

    @classmethod
    def of(cls, outcomes: Sequence[Outcome]) -> "Spread | None":
        if not (ratios := [outcome.ratio for outcome in outcomes if outcome.ratio]):
            return None
        under = (sum(ratio < bar for ratio in ratios) for bar in (NEAR, FLOOR))
        return cls(len(ratios), geometric_mean(ratios), min(ratios), *under)


@dataclass
class Sweep:
    settings: dict[str, Any]  # what all parts of a split run must have in common, such as `gpu` and `seed`
    planned: int
    outcomes: list[Outcome] = field(default_factory=list)

    @property
    def title(self) -> str:
        return "{} of {} cases of seed {seed} on {gpu}".format(len(self.outcomes), self.planned, **self.settings)

    @property
    def failed(self) -> list[Outcome]:
        return [outcome for outcome in self.outcomes if outcome.error]

    def by_kind(self) -> dict[str, list[Outcome]]:
        kinds = defaultdict(list)
        for outcome in sorted(self.outcomes, key=lambda outcome: (outcome.case.family, outcome.case.kind)):
            kinds[outcome.case.kind].append(outcome)
        return kinds

    def meets_bar(self) -> bool:
        spread = Spread.of(self.outcomes)
        if not spread or spread.cases < LEAST_RATIOS or spread.under_floor or self.failed:
            return False
        return (spread.cases - spread.under_near) / spread.cases >= _SHARE_NEAR

    def status(self) -> str:
        spread = Spread.of(self.outcomes)
        speed = (
            f"mean {spread.mean:.3f}, worst {spread.worst:.3f}, {spread.under_near} under {NEAR}, " if spread else ""
        )
        return f"{speed}{len(self.failed)} failed"

    def _print_kinds(self, console: Console) -> None:
        figures = ["cases", "with a ratio", "geometric mean", "worst", f"under {NEAR}", f"under {FLOOR}", "seconds"]
        table = plain_table(["kind", "peers"], figures)
        for kind, outcomes in (self.by_kind() | {"all": self.outcomes}).items():
            peers = "" if kind == "all" else " ".join(sorted({outcome.peer for outcome in outcomes if outcome.peer}))
            cells = ["0", *"----"]
            if spread := Spread.of(outcomes):
                cells = [number(figure, ".3f" if isinstance(figure, float) else "d") for figure in spread]
            table.add_row(kind, peers, str(len(outcomes)), *cells, f"{sum(each.seconds for each in outcomes):.1f}")
        console.print(table)

    def _lines(self) -> list[str]:
        lines = ["The worst:"]
        timed = sorted((outcome for outcome in self.outcomes if outcome.ratio), key=lambda outcome: outcome.ratio or 0)
        lines += (f"  {o.ratio:.3f}  {o.case}: {o.us:.1f} us, {o.peer} {o.peer_us:.1f}" for o in timed[:_WORST])
        reasons = defaultdict(list)
        for outcome in self.outcomes:
            for peer, reason in outcome.passed_over.items():
                reasons[peer, reason.partition(" in ")[0] if reason.startswith("wrong") else reason].append(outcome)
        for (peer, reason), outcomes in sorted(reasons.items(), key=lambda item: -len(item[1]))[:_LISTED]:
            lines.append(f"No time from {peer} in {len(outcomes)} cases, from #{outcomes[0].case.number}: {reason}")
        lines += (f"A fault beside a peer, and none alone: {o.case}" for o in self.outcomes if o.faulted)
        lines += (f"FAILED {outcome.case}: {outcome.error}" for outcome in self.failed)
        if not self.settings["compiling_peers"]:
            lines.append("Stock may prefer DeepGEMM, Humming, FA4 or FlashInfer, which only --compiling-peers runs.")
        stand_ins, untimed = sum(bool(o.passed_over) for o in timed), len(self.outcomes) - len(timed)
        return [
            *lines,
            f"{self.status().capitalize()}. {stand_ins} ratios are against a stand-in, and {untimed} cases have none.",
            f"The bar is {'met' if self.meets_bar() else 'not met'}: no failure, {LEAST_RATIOS} ratios or more, "
            f"{_SHARE_NEAR:.0%} of them at {NEAR} or better, and none under {FLOOR}.",
        ]

    def print(self, console: Console) -> None:
        console.print(f"{self.title}. A ratio is the peer's time over ours.")
        self._print_kinds(console)
        console.print("\n".join(self._lines()), markup=False, emoji=False, soft_wrap=True)
