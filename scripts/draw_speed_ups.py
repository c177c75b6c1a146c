"""Draws the README's table of speed-ups as docs/images/speed-ups.png. Needs Matplotlib."""

from itertools import takewhile
from pathlib import Path

from matplotlib.figure import Figure

ROOT = Path(__file__).parents[1]


def read_table() -> list[list[str]]:
    text = (ROOT / "README.md").read_text()
    lines = takewhile(bool, text[text.index("| Workload |") :].splitlines())
    return [[cell.strip(" *") for cell in line.strip("|").split("|")] for line in lines]


def main() -> None:
    header, _, *rows = read_table()
    figure = Figure(figsize=(11, 4), dpi=150, layout="constrained")
    axes = figure.subplots()
    models = header[2:]
    width = 0.86 / len(models)
    for index, model in enumerate(models):
        speed_ups = [float(row[2 + index]) for row in rows]
        places = [at + (index - (len(models) - 1) / 2) * width for at in range(len(rows))]
        axes.bar_label(axes.bar(places, speed_ups, width, label=model), fmt="%.2f", fontsize=7)
    axes.axhline(1, color="#444444", linewidth=0.8, linestyle="--")
    axes.set_xticks(range(len(rows)), [row[0] for row in rows])
    axes.set_ylabel("Throughput relative to stock vLLM")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside lower center", ncols=len(models), frameon=False, fontsize=9)
    figure.savefig(ROOT / "docs" / "images" / "speed-ups.png")


if __name__ == "__main__":
    main()
