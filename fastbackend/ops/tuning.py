"""Tables of measured configs: their format, and the lookup that comes before the untuned choice."""

import fcntl
import json
import logging
import os
import re
import reprlib
import shutil
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import cache, partial
from importlib.resources import files
from pathlib import Path
from typing import Any, NamedTuple
from uuid import uuid4

from fastbackend.ops import experts_config
from fastbackend.ops.experts_config import EXPERTS_FORMATS, ExpertsConfig
from fastbackend.ops.gemm_config import FORMATS, GemmConfig, Kind, Operands, problem

FORMAT = 2
_LARGEST = 1 << 30  # of any size that the library takes
_COLUMNS = ["first_m", "last_m", *GemmConfig._fields]
_GEMM_FIELDS = "n", "k", "gated", "weights"
_EXPERTS_COLUMNS = ["first_pairs", "last_pairs", *ExpertsConfig._fields]
_SHIPPED = Path(str(files("fastbackend") / "configs" / "gemm"))

_log = logging.getLogger(__name__)


class ExpertsKey(NamedTuple):
    """A layer of experts, as one GPU holds it."""

    experts: int
    hidden: int
    inner: int
    weights: str  # one of FORMATS

    def __str__(self) -> str:
        return f"{self.experts} experts of {self.hidden}/{self.inner} {self.weights}"


# A GEMM's is the weight's rows and columns, whether it is gated, and one of FORMATS.
Key = tuple[int, int, bool, str] | ExpertsKey


class Range(NamedTuple):
    """For experts, M counts the pairs of a token and an expert."""

    first_m: int
    last_m: int
    config: Any  # a GemmConfig or an ExpertsConfig


class Table(NamedTuple):
    gpu: str
    entries: dict[Key, list[Range]]


def _file_name(gpu_name: str) -> str:
    return "-".join(re.findall(r"[a-z0-9]+", gpu_name.lower().removeprefix("nvidia"))) + ".json"


def shipped_table_path(gpu_name: str) -> Path:
    return _SHIPPED / _file_name(gpu_name)


def user_table_path(gpu_name: str) -> Path:
    # Unlike Path's, this expanduser accepts a user with no home, as containers often have.
    folder = os.environ.get("XDG_CONFIG_HOME") or "~/.config"
    path = os.environ.get("FASTBACKEND_TUNING") or f"{folder}/fastbackend/gemm/{_file_name(gpu_name)}"
    return Path(os.path.expanduser(path))


def _parse_ranges(
    rows: list[Any], columns: list[str], make: Callable[..., Any], problem_of: Callable[[Any], str | None]
) -> list[Range]:
    ranges: list[Range] = []
    for row in rows:
        if not isinstance(row, list) or len(row) != len(columns) or any(type(value) is not int for value in row):
            raise ValueError(f"range {reprlib.repr(row)} must be the {len(columns)} integers {', '.join(columns)}")
        span = Range(row[0], row[1], make(*row[2:]))
        if not 1 <= span.first_m <= span.last_m:
            raise ValueError(f"range {row} must have 1 <= {columns[0]} <= {columns[1]}")
        if any(abs(value) > _LARGEST for value in span.config):
            raise ValueError(f"range {row} must have a config of numbers up to 2^30")
        if reason := problem_of(span.config):
            raise ValueError(f"range {row}: {reason}")
        if ranges and span.first_m <= (end := ranges[-1].last_m):
            raise ValueError(f"the range from {span.first_m} must start after the one that ends at {end}")
        ranges.append(span)
    return ranges


def _gemm_problem(operands: Operands, config: GemmConfig) -> str | None:
    # Format 1 asked only for a 16-bit kernel. A config that its own operands cannot run is passed over when looked up.
    reason = problem(config, operands)
    return reason if reason and problem(config, operands._replace(kind=Kind.SIXTEEN_BITS)) else None


def _weights_of(fields: dict[Any, Any], version: int) -> str | None:
    """The format that an entry's remaining fields name."""
    if version == 1:
        return "bf16" if not fields else "fp8" if fields == {"fp8": True} else None
    return next((name for name in FORMATS if fields == {"weights": name}), None)


def _parse_entry(entry: Any, version: int) -> tuple[Key, list[Range]]:
    match entry:
        case {"n": int(n), "k": int(k), "gated": bool(gated), "ranges": list(rows), **rest} if weights := _weights_of(
            rest, version
        ):
            if not all(type(size) is int and 1 <= size <= _LARGEST for size in (n, k)):
                raise ValueError(f"n and k must be integers of at least 1 and at most 2^30, got {n} and {k}")
        case _:
            last = "and may have fp8 (true)" if version == 1 else f"and weights ({', '.join(FORMATS)})"
            raise ValueError(
                f"must have exactly the fields n and k (integers), gated (a boolean) and ranges (a list), {last}"
            )
    problem_of = partial(_gemm_problem, Operands(FORMATS[weights], n, k))
    return (n, k, gated, weights), _parse_ranges(rows, _COLUMNS, GemmConfig, problem_of)


def _parse_experts_entry(entry: Any) -> tuple[Key, list[Range]]:
    match entry:
        case {"experts": count, "hidden": hidden, "inner": inner, "ranges": list(rows), **rest} if (
            weights := _weights_of(rest, FORMAT)
        ):
            sizes = count, hidden, inner
        case _:
            raise ValueError(
                "must have exactly the fields experts, hidden and inner (integers), ranges (a list) "
                f"and weights ({', '.join(FORMATS)})"
            )
    if not all(type(size) is int and 1 <= size <= _LARGEST // 4 for size in sizes) or hidden % 8 or inner % 8:
        raise ValueError(f"its sizes must be integers from 1 to 2^28, and hidden and inner multiples of 8, got {sizes}")
    kind = EXPERTS_FORMATS[weights]
    up, down = Operands(kind, 2 * inner, hidden), Operands(kind, hidden, inner)
    ranges = _parse_ranges(rows, _EXPERTS_COLUMNS, ExpertsConfig, partial(experts_config.problem, up=up, down=down))
    return ExpertsKey(count, hidden, inner, weights), ranges


def _parse_table(document: Any) -> Table:
    if (
        not isinstance(document, dict)
        or document.get("format") not in (1, FORMAT)
        or document.get("columns") != _COLUMNS
    ):
        raise ValueError(f"this version reads only formats 1 and {FORMAT} with the columns {', '.join(_COLUMNS)}")
    if not isinstance(document.get("gpu"), str) or not isinstance(document.get("entries"), list):
        raise ValueError("gpu must be a string and entries a list")
    # Format 1 has no experts, and any other field of it is the user's own.
    layers = document.get("experts", []) if document["format"] == FORMAT else []
    if not isinstance(layers, list) or (layers and document.get("experts_columns") != _EXPERTS_COLUMNS):
        raise ValueError(f"experts must be a list, with the experts_columns {', '.join(_EXPERTS_COLUMNS)}")
    table = Table(document["gpu"], {})
    _add_entries(table, "entry", document["entries"], partial(_parse_entry, version=document["format"]), ("n", "k"))
    _add_entries(table, "experts entry", layers, _parse_experts_entry, ("hidden", "inner"))
    return table


def _add_entries(
    table: Table, what: str, entries: list[Any], parse: Callable[[Any], tuple[Key, list[Range]]], sizes: Sequence[str]
) -> None:
    """An error names the entry by its number and its `sizes`."""
    for number, entry in enumerate(entries, 1):
        try:
            key, ranges = parse(entry)
            if key in table.entries:
                raise ValueError("repeats an earlier entry's shape and weights")
        except ValueError as error:
            shape = f" ({', '.join(f'{name}={entry.get(name)}' for name in sizes)})" if isinstance(entry, dict) else ""
            raise ValueError(f"{what} {number}{shape}: {error}") from None
        table.entries[key] = ranges


def load_table(path: Path) -> Table:
    try:
        return _parse_table(json.loads(path.read_bytes()))
    except ValueError as error:
        raise ValueError(f"tuning table {path}: {error}") from None
    except RecursionError:
        raise ValueError(f"tuning table {path}: its JSON is nested too deeply") from None


def _format_table(table: Table) -> str:
    products: list[str] = []
    layers: list[str] = []
    for key, ranges in sorted(table.entries.items()):
        rows = [[first_m, last_m, *map(int, config)] for first_m, last_m, config in ranges]
        lines, names = (layers, key._fields) if isinstance(key, ExpertsKey) else (products, _GEMM_FIELDS)
        lines.append(json.dumps(dict(zip(names, key, strict=True)) | {"ranges": rows}, separators=(",", ":")))
    header = json.dumps({"format": FORMAT, "gpu": table.gpu, "columns": _COLUMNS}).removesuffix("}")
    text = header + ', "entries": [\n' + ",\n".join(products) + "\n]"
    if layers:
        text += f', "experts_columns": {json.dumps(_EXPERTS_COLUMNS)}, "experts": [\n' + ",\n".join(layers) + "\n]"
    return text + "}\n"


def _overlay(ranges: list[Range], new: Range) -> list[Range]:
    """`new`, and what it leaves of `ranges`. Neighbours with the same config are joined."""
    below = [old._replace(last_m=min(old.last_m, new.first_m - 1)) for old in ranges if old.first_m < new.first_m]
    above = [old._replace(first_m=max(old.first_m, new.last_m + 1)) for old in ranges if old.last_m > new.last_m]
    if below and below[-1].last_m + 1 == new.first_m and below[-1].config == new.config:
        new = new._replace(first_m=below.pop().first_m)
    if above and above[0].first_m - 1 == new.last_m and above[0].config == new.config:
        new = new._replace(last_m=above.pop(0).last_m)
    return [*below, new, *above]


def _replace_file(path: Path, text: str) -> None:
    draft = path.with_name(f".{path.name}.{uuid4().hex}")
    try:
        with draft.open("x") as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        if path.exists():
            shutil.copymode(path, draft)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def merge_table(path: Path, gpu_name: str, entries: Mapping[Key, Sequence[Range]]) -> None:
    """Lay `entries` over the table at `path`, atomically. A damaged table or another GPU's is refused, not replaced."""
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    folder = os.open(path.parent, os.O_RDONLY)
    try:
        # Two tuners that both read before either wrote would lose one's entries. Not every file system locks.
        with suppress(OSError):
            fcntl.flock(folder, fcntl.LOCK_EX)
        table = load_table(path) if path.exists() else Table(gpu_name, {})
        if table.gpu != gpu_name:
            raise ValueError(f"tuning table {path} is for {table.gpu}, not {gpu_name}: write to another file")
        for key, ranges in entries.items():
            for new in ranges:
                table.entries[key] = _overlay(table.entries.get(key, []), new)
        _replace_file(path, _format_table(table))
    finally:
        os.close(folder)


@cache
def _entries(path: Path, gpu_name: str, named_by_user: bool) -> dict[Key, list[Range]]:
    if not os.path.isfile(path):
        if named_by_user:
            _log.warning("Ignoring FASTBACKEND_TUNING: %s is not a file", path)
        return {}
    table = load_table(path)
    if table.gpu != gpu_name:
        _log.warning("Ignoring tuning table %s: it is for %s, and this GPU is %s", path, table.gpu, gpu_name)
        return {}
    return table.entries


def _find(gpu_name: str, m: int, key: Key) -> Any:
    """From the user's table or else the shipped one. A process reads each table once."""
    user = _entries(user_table_path(gpu_name), gpu_name, bool(os.environ.get("FASTBACKEND_TUNING")))
    for entries in (user, _entries(shipped_table_path(gpu_name), gpu_name, False)):
        for first_m, last_m, config in entries.get(key, ()):
            if first_m <= m <= last_m:
                return config
    return None


def lookup(gpu_name: str, m: int, n: int, k: int, gated: bool, weights: str = "bf16") -> GemmConfig | None:
    """The config measured for x [m, k] and weight [n, k]."""
    config: GemmConfig | None = _find(gpu_name, m, (n, k, gated, weights))
    return config


def lookup_experts(gpu_name: str, pairs: int, experts: int, up: Operands, down: Operands) -> ExpertsConfig | None:
    """The config measured for this layer and this many pairs of a token and an expert, if both weights can run it."""
    weights = next(name for name, kind in EXPERTS_FORMATS.items() if kind == up.kind)
    config: ExpertsConfig | None = _find(gpu_name, pairs, ExpertsKey(experts, up.k, down.k, weights))
    if config is None or experts_config.problem(config, up, down):
        return None
    return config._replace(up_half_sm=bool(config.up_half_sm), down_half_sm=bool(config.down_half_sm))
