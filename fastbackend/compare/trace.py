"""Reads GPU kernels out of a PyTorch profiler trace, and writes them as a table and a timeline."""

import csv
import gzip
import json
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from statistics import median
from typing import NamedTuple

_GPU_WORK = {"kernel", "gpu_memcpy", "gpu_memset"}


class Kernel(NamedTuple):
    start_us: float  # since the first kernel
    duration_us: float
    launch: int  # the host call that started it, which all kernels of one CUDA graph replay share
    name: str

    @property
    def is_ours(self) -> bool:
        return "fastbackend::" in self.name


def read_kernels(path: Path) -> list[Kernel]:
    """The kernels, copies and fills of a Chrome trace, in the order in which they started."""
    text = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
    events = [event for event in json.loads(text, strict=False)["traceEvents"] if event.get("cat") in _GPU_WORK]
    origin = min((event["ts"] for event in events), default=0)
    return sorted(Kernel(e["ts"] - origin, e["dur"], e["args"]["correlation"], e["name"]) for e in events)


def graph_replays(kernels: Sequence[Kernel]) -> list[list[Kernel]]:
    launches = defaultdict(list)
    for kernel in kernels:
        launches[kernel.launch].append(kernel)
    return [launch for launch in launches.values() if len(launch) > 1]


def _added_us(kernels: Sequence[Kernel]) -> Iterator[float]:
    """How long each kernel runs after all earlier ones have ended.

    A programmatic dependent launch starts early and waits, so durations count that time twice.
    """
    busy_until = 0.0
    for kernel in kernels:
        end = max(busy_until, kernel.start_us + kernel.duration_us)
        yield end - max(busy_until, kernel.start_us)
        busy_until = end


def write_profile(kernels: Sequence[Kernel], stem: Path) -> None:
    """Write STEM.kernels.txt, with a row for each kernel name, and STEM.timeline.csv.gz, with one for each launch."""
    added, durations = defaultdict(list), defaultdict(list)
    with gzip.open(f"{stem}.timeline.csv.gz", "wt", newline="", compresslevel=6) as file:
        timeline = csv.writer(file)
        timeline.writerow(["start_us", "duration_us", "added_us", "launch", "name"])
        for kernel, time in zip(kernels, _added_us(kernels), strict=True):
            timeline.writerow([*(f"{us:.2f}" for us in (kernel.start_us, kernel.duration_us, time)), *kernel[2:]])
            added[kernel.name].append(time)
            durations[kernel.name].append(kernel.duration_us)
    span = max((kernel.start_us + kernel.duration_us for kernel in kernels), default=0.0)
    busy = sum(map(sum, added.values()))
    lines = [
        f"{len(kernels)} launches over {span / 1e3:.2f} ms, of which the GPU was idle for {(span - busy) / 1e3:.2f}",
        " share   added ms    calls  median added us  median duration us  name",
    ]
    for name, times in sorted(added.items(), key=lambda item: -sum(item[1])):
        figures = f"{sum(times) / span:6.1%} {sum(times) / 1e3:10.2f} {len(times):8} {median(times):16.2f}"
        lines.append(f"{figures} {median(durations[name]):19.2f}  {name}")
    Path(f"{stem}.kernels.txt").write_text("\n".join(lines) + "\n")
