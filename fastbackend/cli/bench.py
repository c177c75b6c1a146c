"""`fastbackend bench gemm`, `attention` and `experts`."""

from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import torch

from fastbackend.bench.attention import GROUPS, NAMED_GROUPS, attention_cases, bench_attention
from fastbackend.bench.batch import TERM
from fastbackend.bench.experts import EXPERTS_PEERS, bench_experts, experts_cases, experts_peers
from fastbackend.bench.experts_inputs import Layers
from fastbackend.bench.gemm import GEMM_PEERS, bench_gemm, peers_for
from fastbackend.bench.gemm_case import NARROW_TOKENS, SHAPES, TOKENS, GemmCase, Variant, gemm_cases
from fastbackend.bench.gemm_draws import random_cases
from fastbackend.bench.gemm_inputs import WEIGHT_STD
from fastbackend.bench.measure import OURS, Result
from fastbackend.bench.peers import PEERS, installed_peers
from fastbackend.bench.pool import Pool
from fastbackend.bench.report import Report
from fastbackend.bench.roofs import measure_roofs
from fastbackend.bench.timing import release_graphs
from fastbackend.cli import sweep
from fastbackend.cli.common import (
    add_layer_arguments,
    chosen_format,
    layers,
    output_file,
    positive,
    progress_bar,
    start_benchmark,
    stdout,
)
from fastbackend.ops.gemm_config import FORMATS

_GEMM_TITLES = {
    "bf16": "bf16 GEMM",
    "fp8": "FP8 GEMM",
    "fp8-block": "FP8 GEMM, scaled in blocks",
    "packed": "Packed bf16 GEMM",
    "int4": "INT4 GEMM",
    "int4-zeros": "INT4 GEMM with zero points",
    "fp4": "FP4 GEMM",
}
_MOST_REQUESTS, _MOST_KEYS = 1 << 16, 1 << 28


def add_parser(subparsers: Any) -> None:
    kernels = subparsers.add_parser("bench", help="time our kernels beside other libraries'").add_subparsers(
        required=True, metavar="KERNEL"
    )
    shared = ArgumentParser(add_help=False)
    shared.add_argument("--json", type=output_file, metavar="FILE", help="write every figure here")
    shared.add_argument("--plot", type=output_file, metavar="FILE", help="draw the ratios here (.png, .svg or .pdf)")
    shared.add_argument("--batch-invariant", action="store_true", help="time our kernels in that mode")

    gemm = kernels.add_parser("gemm", parents=[shared], help="linear and gated_linear against cuBLAS and vLLM")
    gemm.description = (
        "With no MODEL or --shapes, the layers of Llama-3.1-8B. "
        f"For packed and 4-bit weights, -m defaults to {' '.join(map(str, NARROW_TOKENS))}."
    )
    add_layer_arguments(gemm, TOKENS)
    gemm.add_argument(
        "--escapes", type=_share, default=0, metavar="RATE",
        help="move this share of packed weights out of their row's range, beside a normal matrix's own 1e-4",
    )  # fmt: skip
    gemm.add_argument("--fp16", action="store_true", help="in the place of bf16")
    gemm.add_argument("--bias", action="store_true", help="add one, unless the shape is gated")
    gemm.add_argument(
        "--random", type=positive, metavar="COUNT",
        help="draw this many cases from common models' layers, or from those named, in every variant that is not fixed",
    )  # fmt: skip
    gemm.add_argument("--seed", type=int, default=0, help="of --random (default: %(default)s)")
    gemm.add_argument(
        "--peers", nargs="*", choices=list(GEMM_PEERS),
        help="plain and int4 are our own kernels on those weights. Default: all that suit the format, "
        "except marlin and deepgemm, and humming only if it is installed. The last two compile kernels on first use",
    )  # fmt: skip
    gemm.set_defaults(run=_gemm)

    attention = kernels.add_parser("attention", parents=[shared], help="against vLLM's kernels, cuDNN and FlashInfer")
    attention.add_argument(
        "--cases", type=_bounded_case, nargs="+", default=list(GROUPS), metavar="CASE",
        help=f"{', '.join(GROUPS | NAMED_GROUPS)}, or terms REQUESTSxQUERIES/KEYS joined by + "
        "(default: decode prefill)",
    )  # fmt: skip
    attention.add_argument(
        "--peers", nargs="*", choices=list(PEERS),
        help="default: those installed, but fa4 and triton only where vLLM would run them. "
        "These two and FlashInfer compile their kernels on first use",
    )  # fmt: skip
    attention.add_argument("--heads", type=positive, default=32, help="query heads (default: %(default)s)")
    attention.add_argument("--kv-heads", type=positive, default=8, help="default: %(default)s")
    attention.add_argument("--head-size", type=positive, default=128, help="default: %(default)s")
    attention.add_argument("--fp8", action="store_true", help="an e4m3 cache, which of the peers only FA3 and FA4 get")
    attention.set_defaults(run=_attention)

    experts = kernels.add_parser("experts", parents=[shared], help="route and experts against vLLM's")
    experts.add_argument(
        "--layers", nargs="+", default=[], metavar="H/I/E/k",
        help="hidden size, an expert's inner size, experts, and how many a token takes (default: three models')",
    )  # fmt: skip
    experts.add_argument("-m", "--m", type=positive, nargs="+", help="tokens (default: from 1 to several thousand)")
    experts.add_argument("--weights", choices=FORMATS, default="bf16", help="fp4 is MXFP4 (default: %(default)s)")
    experts.add_argument(
        "--skew", type=_skew, nargs="+", default=[0, 1], metavar="S",
        help="how far the experts' mean logits spread: at 0 all are alike, at 100 tokens agree (default: 0 1)",
    )  # fmt: skip
    experts.add_argument(
        "--peers", nargs="*", choices=list(EXPERTS_PEERS),
        help="vllm is the kernels that vLLM picks, marlin is for 4 bits, and tuned is triton after a search that "
        "compiles for minutes. Default: vllm, and triton for bf16, packed and FP8, if vLLM is installed",
    )  # fmt: skip
    experts.set_defaults(run=_experts)

    sweep.add_parser(kernels, shared)


def _skew(text: str) -> float:
    with suppress(ValueError):
        if 0 <= float(text) <= 1000:
            return float(text)
    raise ArgumentTypeError(f"must be a number from 0 to 1000, got {text!r}")


def _share(text: str) -> float:
    with suppress(ValueError):
        if 0 <= float(text) <= 1:
            return float(text)
    raise ArgumentTypeError(f"must be a number from 0 to 1, got {text!r}")


def _bounded_case(text: str) -> str:
    """Checked before the host lists every request and page."""
    terms = [
        (float(groups or 1) * float(requests), float(shared or 0) + float(own))
        for groups, requests, _, shared, own in TERM.findall(text)
    ]
    if sum(count for count, _ in terms) > _MOST_REQUESTS or sum(count * keys for count, keys in terms) > _MOST_KEYS:
        raise ArgumentTypeError(f"must have at most 2^16 requests and 2^28 keys in all, got {text!r}")
    return text


def _gemm_cases(args: Namespace) -> list[GemmCase]:
    named = layers(args)
    formats = [chosen_format(args, model) for model in args.models or [None]]
    if len({weights for weights, _ in formats}) > 1:
        raise ValueError("each MODEL must be stored in the same format, unless --weights names one")
    weights, group_size = formats[0]
    asked = Variant(group_size, args.escapes, args.fp16, args.bias)
    # A quantized model's LM head has another peer.
    chosen = dict.fromkeys(
        (shape, asked._replace(group_size=variant.group_size))
        for _, shape, variant in named
        if shape.weights == weights
    )
    if args.random:
        cases = random_cases(args.random, args.seed, weights, asked, [shape for shape, _ in chosen], args.m)
    else:
        cases = gemm_cases(chosen or [(shape._replace(weights=weights), asked) for shape in SHAPES], args.m)
    for case in cases:
        case.variant.check(case.shape)
    return cases


def _gemm(args: Namespace) -> None:
    cases = _gemm_cases(args)
    shape = cases[0].shape
    bench = partial(bench_gemm, peers=peers_for(shape.weights, args.peers))
    mma_rate = 2 if shape.fp8 else 1  # e4m3 goes twice as fast
    _run(args, _GEMM_TITLES[shape.weights], cases, bench, WEIGHT_STD, mma_rate, list_worst=bool(args.random))


def _attention(args: Namespace) -> None:
    cases = attention_cases(args.cases, args.heads, args.kv_heads, args.head_size)
    cases = [case._replace(fp8=case.fp8 or args.fp8) for case in cases]
    for case in cases:
        case.check()
    bench = partial(bench_attention, peers=installed_peers(cases) if args.peers is None else args.peers)
    kind = "attention" if any(case.pattern.encoder for case in cases) else "causal attention"
    title = f"bf16 {kind}, {args.heads}/{args.kv_heads} heads of {args.head_size}"
    _run(args, f"{title}, e4m3 cache" if args.fp8 else title, cases, bench, std=1)


def _experts(args: Namespace) -> None:
    cases = experts_cases(args.layers, args.m, args.weights, args.skew)
    bench = partial(bench_experts, layers=Layers(), peers=experts_peers(args.weights, args.peers))
    _run(args, f"Experts with {args.weights} weights", cases, bench, WEIGHT_STD, 1 + args.weights.startswith("fp8"))


def _run(
    args: Namespace,
    title: str,
    cases: Sequence[Any],
    bench: Callable[[Any, Pool], Result],
    std: float,
    mma_rate: int = 1,
    list_worst: bool = False,
) -> None:
    gpu = start_benchmark(args)
    if args.batch_invariant:
        title += ", batch invariant"
    torch.manual_seed(0)
    pool = Pool(std)
    roofs = measure_roofs(pool)
    report = Report(title, gpu, roofs._replace(tflops=mma_rate * roofs.tflops))
    try:
        with progress_bar() as progress:
            task = progress.add_task("", total=len(cases))
            for done, case in enumerate(cases):
                progress.update(task, description=str(case), completed=done, refresh=True)
                try:
                    report.results.append(bench(case, pool))
                except RuntimeError as error:
                    raise RuntimeError(f"{case}: {error}") from error
                release_graphs()
    finally:
        if report.results:
            _publish(report, args, list_worst)
    if failed := sum(bool(result.measurements[OURS].error) for result in report.results):
        raise RuntimeError(f"{failed} of {len(cases)} cases did not run or gave a wrong output")


def _publish(report: Report, args: Namespace, list_worst: bool) -> None:
    report.print(stdout())
    if list_worst:
        report.print_worst(stdout())
    if args.json:
        report.write_json(args.json)
    if args.plot:
        from fastbackend.bench.plot import write_plot

        write_plot(report, args.plot)
