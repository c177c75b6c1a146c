"""Measures cases in a child process, so that a kernel which faults or hangs costs only a restart."""

import math
import multiprocessing
import signal
import time
from collections.abc import Sequence
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any

import torch

from fastbackend.bench import timing
from fastbackend.bench.attention import bench_attention
from fastbackend.bench.batch import AttentionCase
from fastbackend.bench.cache_writes import bench_cache_write
from fastbackend.bench.experts import bench_experts
from fastbackend.bench.experts_inputs import ExpertsCase, Layers
from fastbackend.bench.gemm import bench_gemm
from fastbackend.bench.gemm_case import GemmCase
from fastbackend.bench.gemm_inputs import WEIGHT_STD
from fastbackend.bench.measure import Result, one_line
from fastbackend.bench.norms import NormCase, bench_norm
from fastbackend.bench.pool import Pool
from fastbackend.bench.sweep.draws import Work
from fastbackend.ops.invariance import is_batch_invariant, set_batch_invariant

START_METHOD = "spawn"  # CUDA does not survive a fork.
_START_SECONDS, _EXIT_SECONDS = 300, 10


class CaseError(RuntimeError):
    """A case gave no result at all."""


class DeadlineError(Exception):
    """The sweep's time is up. The case that was running is not at fault."""


class _Bench:
    """Holds the random data that cases share."""

    def __init__(self) -> None:
        self._weights, self._caches, self._layers = Pool(WEIGHT_STD), Pool(1), Layers()

    def run(self, work: Work, peers: Sequence[str], effort: timing.Effort) -> Result:
        match work:
            case GemmCase():
                return bench_gemm(work, self._weights, peers, effort)
            case ExpertsCase():
                return bench_experts(work, self._weights, self._layers, peers, effort)
            case AttentionCase():
                return bench_attention(work, self._caches, peers, effort)
            case NormCase():
                return bench_norm(work, self._caches, peers, effort)
        return bench_cache_write(work, self._caches, peers, effort)

    def is_sound(self) -> bool:
        """A fault ruins the CUDA context, and a capture that failed can ruin torch's random numbers."""
        try:
            torch.randn(1, device=self._weights.device).item()
            timing.release_graphs()
        except RuntimeError:
            return False
        return True


@torch.no_grad()
def _serve(parent: Connection, batch_invariant: bool, time_limit: float) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent ends this process.
    signal.signal(signal.SIGALRM, signal.SIG_DFL)  # If the parent is killed first, this ends a hang.
    torch.set_num_threads(1)  # The host's tensors are small.
    set_batch_invariant(batch_invariant)
    bench = _Bench()
    with suppress(EOFError, BrokenPipeError):
        parent.send(bench.is_sound())
        while True:
            seed, *arguments = parent.recv()
            signal.setitimer(signal.ITIMER_REAL, time_limit + _EXIT_SECONDS)
            answer: Result | str
            try:
                torch.manual_seed(seed)
                answer = bench.run(*arguments)
            except Exception as error:  # CUDA's errors arrive under several types
                answer = one_line(error)
            parent.send((answer, bench.is_sound()))
            signal.setitimer(signal.ITIMER_REAL, 0)


class Worker:
    """Starts its process when there is a case, and again after a fault. `deadline` is a `time.monotonic()`."""

    def __init__(self, time_limit: float, deadline: float = math.inf) -> None:
        self._time_limit, self._deadline = time_limit, deadline
        self._child: Any = None

    def _start(self) -> None:
        context: Any = multiprocessing.get_context(START_METHOD)
        self._connection, theirs = context.Pipe()
        self._child = context.Process(target=_serve, args=(theirs, is_batch_invariant(), self._time_limit), daemon=True)
        with theirs:
            self._child.start()
        try:
            sound = self._receive(_START_SECONDS)
        except CaseError as error:
            raise RuntimeError(f"the process that measures did not start: {error}") from None
        if not sound:
            raise RuntimeError("the process that measures cannot use the GPU")

    def _receive(self, seconds: float) -> Any:
        left = self._deadline - time.monotonic()
        try:
            if left > 0 and self._connection.poll(min(seconds, left)):
                return self._connection.recv()
            if left < seconds:
                raise DeadlineError
            failure = f"no result in {seconds:g} s"
        except (EOFError, OSError):
            self._child.join(_EXIT_SECONDS)
            failure = f"the process exited with status {self._child.exitcode}"
        self.close()
        raise CaseError(failure)

    def measure(self, seed: int, work: Work, peers: Sequence[str], effort: timing.Effort) -> Result:
        if self._child is None:
            self._start()
        with suppress(OSError):  # If the process has died, the wait says how.
            self._connection.send((seed, work, peers, effort))
        answer, sound = self._receive(self._time_limit)
        if not sound:
            self.close()
        if not sound or isinstance(answer, str):
            raise CaseError(answer if isinstance(answer, str) else "left the GPU unusable")
        result: Result = answer
        return result

    def close(self) -> None:
        if self._child is not None:
            self._child.kill()
            self._child.join(_EXIT_SECONDS)
            self._connection.close()
            self._child = None
