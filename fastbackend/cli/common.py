"""What the commands that measure kernels share."""

import json
import sys
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Mapping, Sequence
from importlib.util import find_spec
from itertools import combinations
from pathlib import Path
from typing import Any, NamedTuple

import torch
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from fastbackend.bench.checkpoint import Format, stored_format
from fastbackend.bench.gemm_case import WHOLE_ROW, Variant
from fastbackend.bench.models import shape_names
from fastbackend.bench.shapes import LM_HEAD, Shape, layer_shapes
from fastbackend.ops.chips import HOPPER
from fastbackend.ops.gemm_config import FORMATS
from fastbackend.ops.invariance import set_batch_invariant
from fastbackend.ops.tuning import user_table_path

_PLOT_SUFFIXES = (".png", ".svg", ".pdf")


class Layer(NamedTuple):
    name: str
    shape: Shape
    variant: Variant


def positive(text: str) -> int:
    if not text.isdecimal() or not 1 <= float(text) <= 1 << 30:
        raise ArgumentTypeError(f"must be a whole number of at least 1 and at most 2^30, got {text!r}")
    return int(text)


def _group_size(text: str) -> int:
    return WHOLE_ROW if text == "row" else positive(text)


def json_object(text: str) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except json.JSONDecodeError as error:
        raise ArgumentTypeError(f"is not JSON: {error}") from error
    if not isinstance(value, dict):
        raise ArgumentTypeError(f"must be a JSON object, got {text}")
    return value


def output_file(text: str) -> Path:
    """Checked while parsing, so that no measurement is lost to a mistyped path."""
    path = Path(text)
    if path.is_dir() or not path.parent.is_dir():
        raise ArgumentTypeError(f"must be a file in a folder that exists, got {text!r}")
    return path


def require_distinct(files: Mapping[str, Path | None]) -> None:
    """Refuse two of these named files that are one, under any spelling or link."""
    given = [(name, path) for name, path in files.items() if path]
    for (first, a), (second, b) in combinations(given, 2):
        if a.resolve() == b.resolve() or (a.exists() and b.exists() and a.samefile(b)):
            raise ValueError(f"{second} must not be the same file as {first}, {a}")


def add_layer_arguments(parser: ArgumentParser, tokens: Sequence[int]) -> None:
    parser.add_argument(
        "models", nargs="*", metavar="MODEL",
        help=f"a checkpoint folder, a config.json, a .safetensors file, or one of {', '.join(shape_names())}",
    )  # fmt: skip
    parser.add_argument("--tp", type=positive, nargs="+", metavar="N", help="tensor-parallel sizes (default: 1)")
    parser.add_argument("--shapes", nargs="+", default=[], metavar="NxK", help="weights: 4096x4096, 8192x2048:gated")
    formats = parser.add_mutually_exclusive_group()
    formats.add_argument(
        "--weights", choices=FORMATS,
        help="fp8 is scaled by row and fp8-block by 128 x 128; packed is lossless bf16; int4-zeros has zero points "
        "(default: what MODEL's config says, or else bf16)",
    )  # fmt: skip
    formats.add_argument("--fp8", action="store_const", dest="weights", const="fp8", help="short for --weights fp8")
    parser.add_argument(
        "--group-size", type=_group_size, metavar="G",
        help="of 4-bit weights: 32, 64, a multiple of 128 or row for INT4, and 16 (NVFP4) or 32 (MXFP4) for fp4 "
        "(default: what MODEL's config says, or else 128 and 16)",
    )  # fmt: skip
    parser.add_argument(
        "-m", "--m", type=positive, nargs="+", help=f"rows of x (default: {' '.join(map(str, tokens))})"
    )


def chosen_format(args: Namespace, model: str | None) -> Format:
    """What the arguments ask for, and where they do not say, what the model is stored in."""
    stored = stored_format(model) if model and not args.weights else Format(args.weights or "bf16")
    return stored._replace(group_size=args.group_size or stored.group_size)


def layers(args: Namespace) -> list[Layer]:
    """The weights that `add_layer_arguments` selects. `--shapes` are in the first model's format."""
    if args.tp and not args.models:
        raise ValueError("--tp needs a MODEL to shard")
    sources = [(model, layer_shapes(model, tp)) for model in args.models for tp in args.tp or [1]]
    sources.append((next(iter(args.models), None), {text: Shape.parse(text) for text in args.shapes}))
    found = []
    for model, shapes in sources:
        weights, group_size = chosen_format(args, model)
        for name, shape in shapes.items():
            # Checkpoints leave the LM head in 16 bits. The plugins pack it unless it is tied to the embedding.
            if name == LM_HEAD:
                found.append(Layer(name, shape, Variant()))
            if name != LM_HEAD or weights == "packed":
                found.append(Layer(name, shape._replace(weights=weights), Variant(group_size)))
    for _, shape, variant in found:
        variant.check(shape)
    return found


def require_gpu() -> str:
    """The current GPU's name."""
    if not torch.cuda.is_available():
        raise RuntimeError("this command needs a Hopper GPU (H100 or H200), and torch finds no CUDA device")
    name = torch.cuda.get_device_name()
    if torch.cuda.get_device_capability() != HOPPER:
        raise RuntimeError(f"this command needs a Hopper GPU (H100 or H200), and the current one is {name}")
    return name


def start_benchmark(args: Namespace) -> str:
    """Check and apply the options that all benchmarks have. Returns the GPU's name."""
    if args.plot and args.plot.suffix not in _PLOT_SUFFIXES:
        raise ValueError(f"--plot must end in one of {', '.join(_PLOT_SUFFIXES)}, got {args.plot}")
    if args.plot and not find_spec("matplotlib"):
        raise RuntimeError("--plot needs matplotlib: pip install 'fastbackend[plot]'")
    gpu = require_gpu()
    require_distinct({"the table that serving reads": user_table_path(gpu), "--json": args.json, "--plot": args.plot})
    set_batch_invariant(args.batch_invariant)
    return gpu


def stdout() -> Console:
    console = Console(highlight=False)
    if not console.is_terminal:
        console.width = 200  # rich would squeeze tables into 80 columns
    return console


def progress_bar() -> Progress:
    # Drawn only between cases: a refreshing thread would take the GIL from the timed calls.
    console = Console(stderr=True)
    columns = *Progress.get_default_columns(), MofNCompleteColumn()
    return Progress(
        *columns,
        console=console,
        auto_refresh=False,
        transient=True,
        disable=not console.is_terminal,
        redirect_stdout=sys.stdout.isatty(),
    )
