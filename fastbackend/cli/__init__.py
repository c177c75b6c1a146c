"""The `fastbackend` command."""

import sys
from argparse import ArgumentParser
from collections.abc import Sequence

from fastbackend.bench.measure import one_line
from fastbackend.cli import bench, compare, doctor, tune


def main(argv: Sequence[str] | None = None) -> int:
    parser = ArgumentParser(prog="fastbackend", description="Check, measure and tune fastbackend.")
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")
    for command in (doctor, bench, tune, compare):
        command.add_parser(subparsers)
    args, others = parser.parse_known_args(argv)
    if others and "engine_flags" not in args:
        parser.error(f"unrecognized arguments: {' '.join(others)}")
    args.engine_flags = others
    try:
        return args.run(args) or 0
    except (ValueError, OSError, RuntimeError) as error:
        print(f"fastbackend: error: {one_line(error)}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
