"""`fastbackend doctor`."""

from argparse import Namespace
from collections.abc import Iterable
from itertools import chain
from typing import Any

from rich.table import Column, Table
from rich.text import Text

from fastbackend.bench.models import resolve_model, shape_names
from fastbackend.cli.common import json_object, positive, stdout
from fastbackend.doctor import installation
from fastbackend.doctor.families import FAMILIES, TUNED
from fastbackend.doctor.finding import Finding
from fastbackend.doctor.layers import layers_by_size, layers_in_vllm
from fastbackend.doctor.self_test import TIME_LIMIT, select, self_test
from fastbackend.ops.chips import max_head_size

_COLOURS = {"ok": "green", "warning": "yellow"}


def add_parser(subparsers: Any) -> None:
    parser = subparsers.add_parser(
        "doctor",
        help="check the installation, the kernels and a model's layers",
        epilog="Other flags after MODEL go to vLLM's engine, such as --tensor-parallel-size 2 or --enable-lora.",
    )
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
    parser.add_argument(
        "--engine-args", type=json_object, default={}, metavar="JSON", help="arguments of vllm.LLM to build MODEL with"
    )
    parser.set_defaults(run=_doctor, engine_flags=[])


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
    has_vllm = installation.installed_version("vllm")
    if (args.engine_args or args.engine_flags) and not (model and has_vllm):
        given = " ".join(args.engine_flags) or "--engine-args"
        raise ValueError(f"{given}: the engine's arguments need {'vLLM' if model else 'a MODEL before them'}")
    library, driver, chip = installation.library(), installation.driver(), installation.capability()
    tables = list(installation.tuning_tables())
    set_up = [library, installation.gpu(), driver, *installation.engines(), *installation.variables(), *tables]
    failures = _section("Installation", set_up)
    if chip and (largest_head := max_head_size(chip)) and not library.failed and not driver.failed:
        # They would fail on the table, and look like faults of the kernels.
        blocked = [name for name in families if name in TUNED and any(table.failed for table in tables)]
        findings = self_test(
            {n: f for n, f in families.items() if n not in blocked}, "cuda", largest_head, args.time_limit
        )
        skipped = [Finding("warning", name, "not tested until the tuning table can be read") for name in blocked]
        failures += _section("Kernels", chain(findings, skipped))
    if model:
        how = "in vLLM" if has_vllm else "by size"
        layers = layers_in_vllm(model, args.engine_args, args.engine_flags) if has_vllm else layers_by_size(model)
        failures += _section(f"Layers of {model.name} {how}{'' if chip else ', on a Hopper GPU'}", layers)
    print(f"Problems found: {failures}." if failures else "All is well.")
    return int(failures > 0)
