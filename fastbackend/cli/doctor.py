"""`fastbackend doctor`."""

from argparse import Namespace
from collections.abc import Iterable
from typing import Any

from rich.table import Column, Table
from rich.text import Text

from fastbackend.bench.models import resolve_model, shape_names
from fastbackend.cli.common import positive, stdout
from fastbackend.doctor import installation
from fastbackend.doctor.families import FAMILIES
from fastbackend.doctor.finding import Finding
from fastbackend.doctor.layers import layers_by_size, layers_in_vllm
from fastbackend.doctor.self_test import TIME_LIMIT, select, self_test
from fastbackend.ops.chips import max_head_size

_COLOURS = {"ok": "green", "warning": "yellow"}


def add_parser(subparsers: Any) -> None:
    parser = subparsers.add_parser("doctor", help="check the installation, the kernels and a model's layers")
    parser.add_argument(
        "model", nargs="?", metavar="MODEL", help=f"a model folder, a Hub id, or one of {', '.join(shape_names())}"
    )
    parser.add_argument(
        "--only", action="append", default=[], metavar="FAMILY", help=f"test only these kernels: {', '.join(FAMILIES)}"
    )
    parser.add_argument(
        "--time-limit", type=positive, default=TIME_LIMIT, metavar="SECONDS",
        help="how long one call may take before it counts as a hang (default: %(default)s)",
    )  # fmt: skip
    parser.set_defaults(run=_doctor)


def _section(title: str, findings: Iterable[Finding]) -> int:
    """Print each finding as it arrives, and count the failures."""
    console, failures = stdout(), 0
    console.print(Text(title, "bold"))
    for finding in findings:
        row = Table.grid(Column(width=9), Column(min_width=19, no_wrap=True), Column(overflow="fold"))
        status = Text(f" {finding.status}", _COLOURS.get(finding.status, "red"))
        row.add_row(status, Text(f"{finding.subject}  "), Text(finding.detail))
        console.print(row)
        failures += finding.failed
    return failures


def _doctor(args: Namespace) -> int:
    families = select(args.only)
    model = None if args.model is None else resolve_model(args.model)
    library, chip = installation.library(), installation.capability()
    set_up = [library, installation.gpu(), installation.driver(), *installation.engines(), *installation.variables()]
    failures = _section("Installation", set_up)
    if chip and (largest_head := max_head_size(chip)) and not library.failed:
        failures += _section("Kernels", self_test(families, "cuda", largest_head, args.time_limit))
    if model:
        has_vllm = installation.installed_version("vllm")
        how, layers = ("in vLLM", layers_in_vllm) if has_vllm else ("by size", layers_by_size)
        failures += _section(f"Layers of {model.name} {how}{'' if chip else ', on a Hopper GPU'}", layers(model))
    print(f"Problems found: {failures}." if failures else "All is well.")
    return int(failures > 0)
