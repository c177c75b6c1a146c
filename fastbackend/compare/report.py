"""Shows a comparison as tables and as a chart."""

from collections.abc import Iterator
from pathlib import Path

from rich import box
from rich.console import Console
from rich.table import Table

from fastbackend.compare.comparison import Comparison
from fastbackend.compare.engine import OURS, STOCK, has_experts
from fastbackend.compare.workloads import Latency
from fastbackend.engines.support import ENGINE_NAMES


def _title(comparison: Comparison) -> str:
    facts = next((side.engine for side in comparison.sides.values() if side.engine), None)
    model, engine = comparison.settings.model.name, comparison.settings.engine
    return f"{model}, {facts['device']}, {ENGINE_NAMES[engine]} {facts[engine]}" if facts else model


def figures_table(labels: list[str], figures: list[str]) -> Table:
    table = Table(*labels, box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for heading in figures:
        table.add_column(heading, justify="right")
    return table


def _latency(latency: Latency | None, digits: int) -> str:
    return f"{latency.median_ms:.{digits}f}/{latency.p99_ms:.{digits}f}" if latency else "-"


def _speed_table(comparison: Comparison) -> Table:
    table = figures_table(
        ["Workload", "Engine"], ["Seconds", "Tokens/s", "TTFT ms\nmedian/p99", "ITL ms\nmedian/p99", "Speed-up"]
    )
    for name in comparison.settings.workloads:
        label = name
        for variant, side in comparison.sides.items():
            if timing := side.timings.get(name):
                speedup = comparison.speedup(variant, name)
                table.add_row(
                    label,
                    variant,
                    f"{timing.seconds:.3f}",
                    f"{timing.tokens_per_second:,.0f}",
                    _latency(timing.first_token, 0),
                    _latency(timing.inter_token, 2),
                    f"{speedup:.3f}x" if speedup and variant != STOCK else "",
                )
                label = ""
    return table


def _engine_table(comparison: Comparison) -> Table:
    table = figures_table(
        ["Engine"], ["KV cache\ntokens", "Log-prob difference\nmean/max", "Same top\ntoken", "Positions"]
    )
    stock = comparison.sides[STOCK].engine.get("cache_tokens")
    for variant, side in comparison.sides.items():
        if not (tokens := side.engine.get("cache_tokens")):
            continue
        cells = [f"{tokens:,}"]
        if comparison.arguments.keys() & {"kv_cache_memory_bytes", "max_total_tokens"}:
            cells[0] += " (fixed)"
        elif stock and variant != STOCK:
            cells[0] += f" ({tokens / stock - 1:+.2%})"
        if found := side.agreement:
            difference = f"{found.mean_difference:.4f}/{found.max_difference:.4f}"
            cells += [difference, f"{found.same_top_token:.1%}", str(found.positions)]
        table.add_row(variant, *cells)
    return table


def _notes(comparison: Comparison) -> Iterator[str]:
    caches = [tokens for side in comparison.sides.values() if (tokens := side.engine.get("cache_tokens"))]
    for name, workload in comparison.settings.workloads.items():
        if not all(comparison.fits(variant, workload) for variant in comparison.sides):
            yield f"{name} ({workload}) was skipped: its requests are longer than the model's context."
        elif caches and (needed := workload.cache_tokens()) > min(caches):
            yield f"{name} has {needed:,} tokens, more than the KV cache holds, so some requests waited for room."
    loads = {variant: side.loading for variant, side in comparison.sides.items() if side.loading}
    if loads and any(side.packed for side in comparison.sides.values()):
        figures = (f"{variant} {load['gib']:.2f} GiB in {load['seconds']:.1f} s" for variant, load in loads.items())
        yield f"Weights loaded, packed except in stock: {', '.join(figures)}."
    mixture, launches = has_experts(comparison.settings.model), comparison.sides[OURS].engine.get("launches")
    if mixture and launches and "experts" not in launches:
        yield "The experts ran on stock's kernels on every side: the start-up line says why."
    if comparison.arguments.get("load_format") == "dummy":
        yield "The weights are dummies: the timings hold, but the agreement says little about accuracy."
        if mixture:
            yield "Dummy weights, with their biases set to zero, load the experts more evenly than trained ones."


def print_report(comparison: Comparison, console: Console) -> None:
    console.print(_title(comparison), style="bold", markup=False, highlight=False)
    for table in _speed_table(comparison), _engine_table(comparison):
        if table.rows:
            console.print(table)
    for note in _notes(comparison):
        console.print(note, highlight=False)


def write_chart(comparison: Comparison, path: Path) -> None:
    """Bars of throughput relative to stock, grouped by workload."""
    from matplotlib.figure import Figure  # an optional dependency

    names, sides = list(comparison.sides[STOCK].timings), comparison.sides
    # Parts are drawn in the order in which they add up, before the whole.
    variants = sorted(sides, key=lambda variant: (variant != STOCK, -len(sides[variant].disabled)))
    colours = ["#9aa0a6", *["#b7d4f4", "#6aa5e8", "#3f82d4"][: len(variants) - 2], "#1a5fb4"]
    figure = Figure(figsize=(11, 4), dpi=150, layout="constrained")
    axes = figure.subplots()
    width = 0.84 / len(variants)
    for index, (variant, colour) in enumerate(zip(variants, colours, strict=True)):
        bars = {at: speedup for at, name in enumerate(names) if (speedup := comparison.speedup(variant, name))}
        places = [at + (index - (len(variants) - 1) / 2) * width for at in bars]
        drawn = axes.bar(places, list(bars.values()), width, label=variant, color=colour)
        if variant != STOCK:
            axes.bar_label(drawn, fmt="%.2fx", fontsize=10 if len(variants) == 2 else 7)
    axes.set_xticks(range(len(names)), [f"{name}\n{comparison.settings.workloads[name]}" for name in names])
    axes.set(ylabel="Throughput relative to stock", xlabel="Requests x input/output tokens", title=_title(comparison))
    axes.margins(y=0.1)
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside lower center", ncols=len(variants), frameon=False)
    figure.savefig(path)
