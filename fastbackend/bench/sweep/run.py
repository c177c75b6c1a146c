"""Gives each case a verdict: our result, and the time of the first of its peers that works."""

import time
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field

from fastbackend.bench.measure import OURS, Result
from fastbackend.bench.sweep.draws import Case
from fastbackend.bench.sweep.stock import stock_peers
from fastbackend.bench.sweep.worker import CaseError, Worker
from fastbackend.bench.timing import QUICK, THOROUGH, Effort

NEAR, FLOOR = 0.95, 0.85  # The bar: 99% of ratios reach the first, and all the second.
_MOST_FAULTS = 2  # of a peer. Each may cost a restart


@dataclass
class Outcome:
    case: Case
    us: float | None = None
    error: str | None = None  # why ours did not run, or how it is wrong
    peer: str | None = None
    peer_us: float | None = None
    first_ratio: float | None = None  # if it was under NEAR, and so measured again for longer
    passed_over: dict[str, str] = field(default_factory=dict)  # why each earlier peer gave no time
    faulted: bool = False  # beside a peer, and not alone. A rare fault of ours would look the same
    seconds: float = 0

    @property
    def ratio(self) -> float | None:
        return self.peer_us / self.us if self.peer_us and self.us and not self.error else None


class Runner:
    def __init__(self, worker: Worker, compiling: bool = False, without: Iterable[str] = ()) -> None:
        self._worker, self._compiling = worker, compiling
        self._left_out = dict.fromkeys(without, "left out by --without")
        self._faults = Counter[str]()

    def outcome(self, case: Case) -> Outcome:
        outcome, start = Outcome(case), time.monotonic()
        for peer in stock_peers(case.work, self._compiling):
            if reason := self._left_out.get(peer) or self._beside(outcome, peer, QUICK):
                outcome.passed_over[peer] = reason
                continue
            if outcome.ratio and outcome.ratio < NEAR:
                outcome.first_ratio = outcome.ratio
                self._beside(outcome, peer, THOROUGH)
            break
        if outcome.us is None and outcome.error is None:
            self._alone(outcome)
        outcome.seconds = time.monotonic() - start
        return outcome

    def _measure(self, outcome: Outcome, peers: list[str], effort: Effort) -> Result:
        result = self._worker.measure(outcome.case.number, outcome.case.work, peers, effort)
        # One wrong output is enough, whatever later runs give.
        outcome.error = outcome.error or result.measurements[OURS].error
        if outcome.us is None or any(result.ratio(peer) for peer in peers):
            outcome.us = result.measurements[OURS].us
        return result

    def _alone(self, outcome: Outcome) -> None:
        try:
            self._measure(outcome, [], QUICK)
        except CaseError as error:
            outcome.error = str(error)

    def _beside(self, outcome: Outcome, peer: str, effort: Effort) -> str | None:
        """Returns why the peer has no time, unless the fault is ours."""
        try:
            theirs = self._measure(outcome, [peer], effort).measurements[peer]
        except CaseError as error:
            self._alone(outcome)
            if outcome.error:
                return None
            self._faults[peer] += 1
            if self._faults[peer] == _MOST_FAULTS:
                self._left_out[peer] = f"left out after {_MOST_FAULTS} faults"
            outcome.faulted = True
            return str(error)
        if not theirs.error:
            outcome.peer, outcome.peer_us = peer, theirs.us
        return theirs.error
