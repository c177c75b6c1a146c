"""`fastbackend bench sweep`."""

import math
import time
from argparse import ArgumentParser, Namespace
from collections.abc import Sequence
from contextlib import closing, suppress
from functools import partial
from typing import Any

from fastbackend.bench.experts import EXPERTS_PEERS
from fastbackend.bench.gemm import GEMM_PEERS
from fastbackend.bench.peers import PEERS
from fastbackend.bench.sweep import saved
from fastbackend.bench.sweep.draws import FAMILIES, MOST_CASES, Case, draw_cases
from fastbackend.bench.sweep.report import Sweep
from fastbackend.bench.sweep.run import Runner
from fastbackend.bench.sweep.stock import stock_peers
from fastbackend.bench.sweep.worker import DeadlineError, Worker
from fastbackend.cli.common import positive, progress_bar, start_benchmark, stdout

_UPDATE_SECONDS, _LONGEST_LIMIT = 5, 86_400


def add_parser(kernels: Any, shared: ArgumentParser) -> None:
    summary = "random cases of every op from popular models, each beside the kernel that stock vLLM would run"
    parser = kernels.add_parser("sweep", parents=[shared], help=summary, description=summary)
    add = parser.add_argument
    add("--count", type=positive, default=1600, help="cases to draw (default: %(default)s)")
    add("--seed", type=int, default=0, help="default: %(default)s")
    add("--only", nargs="+", choices=list(FAMILIES), help="run only the drawn cases of these families")
    add("--numbers", type=positive, nargs="+", metavar="N", help="run only the cases with these numbers")
    add("--list", action="store_true", help="print the cases and their peers, and run nothing")
    add("--seconds", type=positive, help="stop after this long")
    add("--resume", action="store_true", help="keep the cases that the --json file has, and run the others")
    add(
        "--time-limit", type=positive, default=90, metavar="SECONDS",
        help="how long a case may take, with what its peer compiles, before it counts as a hang (default: %(default)s)",
    )  # fmt: skip
    add(
        "--compiling-peers", action="store_true",
        help="where stock prefers them, use DeepGEMM, Humming, FA4 and FlashInfer, which compile for most shapes",
    )  # fmt: skip
    add(
        "--without", nargs="+", default=[], choices=sorted({*GEMM_PEERS, *PEERS, *EXPERTS_PEERS, "vllm"}),
        metavar="PEER", help="peers not to call",
    )  # fmt: skip
    parser.set_defaults(run=_sweep)


def _cases(args: Namespace) -> list[Case]:
    count = max(args.numbers) if args.numbers else args.count
    if count > MOST_CASES:
        raise ValueError(f"{'--numbers' if args.numbers else '--count'} must be at most {MOST_CASES}, got {count}")
    cases = [case for case in draw_cases(count, args.seed) if case.family in (args.only or FAMILIES)]
    if not (cases := [case for case in cases if not args.numbers or case.number in args.numbers]):
        raise ValueError(f"--only: none of the cases is of {' or '.join(args.only)}")
    return cases


def _run(cases: Sequence[Case], sweep: Sweep, args: Namespace) -> None:
    start = updated = time.monotonic()
    worker = Worker(args.time_limit, start + (args.seconds or math.inf))
    runner = Runner(worker, args.compiling_peers, args.without)
    with closing(worker), progress_bar() as progress, suppress(DeadlineError):
        task = progress.add_task("", total=sweep.planned, completed=len(sweep.outcomes))
        say = partial(progress.console.print, markup=False, emoji=False, soft_wrap=True)
        for case in cases:
            sweep.outcomes.append(outcome := runner.outcome(case))
            progress.update(task, description=sweep.status(), advance=1, refresh=True)
            if outcome.error:
                say(f"FAILED {case}: {outcome.error}")
            if time.monotonic() - updated >= _UPDATE_SECONDS:
                updated = time.monotonic()
                if progress.disable:
                    say(f"{updated - start:4.0f} s  {len(sweep.outcomes)}/{sweep.planned}  {sweep.status()}")
                if args.json:
                    saved.write(sweep, args.json)


def _publish(sweep: Sweep, args: Namespace) -> None:
    if args.json:
        saved.write(sweep, args.json)
    sweep.print(stdout())
    if args.json and (left := sweep.planned - len(sweep.outcomes)):
        print(f"{left} cases are left, which the same command runs with --resume.")
    if args.plot:
        from fastbackend.bench.sweep.plot import write_plot

        write_plot(sweep, args.plot)


def _sweep(args: Namespace) -> None:
    if args.resume and not args.json:
        raise ValueError("--resume needs --json, the file to go on from")
    if args.time_limit > _LONGEST_LIMIT:
        raise ValueError(f"--time-limit must be at most {_LONGEST_LIMIT}, got {args.time_limit}")
    cases = _cases(args)
    if args.list:
        for case in cases:
            print(f"{case}  ({case.kind}; {' or '.join(stock_peers(case.work, args.compiling_peers)) or 'no peer'})")
        return
    settings = {"gpu": start_benchmark(args), **saved.versions()}
    settings |= {name: getattr(args, name) for name in ("seed", "batch_invariant", "compiling_peers")}
    earlier = saved.read(args.json, settings) if args.resume and args.json.exists() else []
    done = {outcome.case.number for outcome in earlier}
    cases = [case for case in cases if case.number not in done]
    sweep = Sweep(settings, len(earlier) + len(cases), earlier)
    try:
        _run(cases, sweep, args)
    finally:
        if sweep.outcomes:
            _publish(sweep, args)
    if not sweep.outcomes:
        raise RuntimeError(f"no case ended within --seconds {args.seconds}")
    if sweep.failed:
        raise RuntimeError(f"{len(sweep.failed)} of {len(sweep.outcomes)} cases did not run or gave a wrong output")
