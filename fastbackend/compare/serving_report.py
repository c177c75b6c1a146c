"""Shows a comparison of servers as a table."""

from collections.abc import Iterator

from rich.console import Console

from fastbackend.compare.engine import STOCK
from fastbackend.compare.report import figures_table
from fastbackend.compare.server import LATENCIES
from fastbackend.compare.serving import Figures, Serving

_DIGITS = {"request_throughput": 2, "output_throughput": 0, "ttft": 1, "tpot": 2, "itl": 2, "e2el": 0}


def _cells(figures: Figures, as_gains: bool = False) -> Iterator[str]:
    for column, digits in _DIGITS.items():
        names = (f"median_{column}_ms", f"p99_{column}_ms") if column in LATENCIES else (column,)
        form = "{:.2f}x" if as_gains else f"{{:,.{digits}f}}"
        yield "/".join(form.format(figures[name]) if figures.get(name) else "-" for name in names)


def print_serving_report(serving: Serving, console: Console) -> None:
    console.print(f"{serving.settings.model.name}, vllm serve at {serving.rate:g} requests a second", markup=False)
    latencies = [f"{latency.upper()} ms\nmedian/p99" for latency in LATENCIES]
    table = figures_table(["Workload", "Server", "Runs"], ["Requests/s", "Output\ntokens/s", *latencies])
    for name in serving.workloads:
        for variant, side in serving.sides.items():
            if medians := side.medians(name):
                runs = side.runs[name]
                table.add_row(name, variant, "first", *_cells(runs[0]))
                if len(runs) > 1:
                    table.add_row("", "", f"median of {len(runs)}", *_cells(medians))
                if variant != STOCK and (gains := serving.gains(variant, name)):
                    table.add_row("", "", "gain", *_cells(gains, as_gains=True))
    console.print(table)
    console.print("A gain above 1 is better. A server that keeps up has the throughput that it is offered.")
    if serving.arguments.get("load_format") == "dummy":
        console.print("The weights are dummies.")
