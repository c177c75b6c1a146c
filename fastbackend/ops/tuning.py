"""Tables of measured GEMM configs: their format, and the lookup that comes before the cost model."""

import fcntl
import json
import logging
import os
import re
import reprlib
import shutil
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cache
from importlib.resources import files
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple
from uuid import uuid4

from fastbackend.ops.gemm_config import FORMATS, GemmConfig, Kind, Operands, problem

FORMAT = 2
_LARGEST = 1 << 30  # of any size that the library takes
_COLUMNS = ["first_m", "last_m", *GemmConfig._fields]
_SHIPPED = Path(str(files("fastbackend") / "configs" / "gemm"))

_log = logging.getLogger(__name__)

Key = tuple[int, int, bool, str]  # the weight's rows and columns, whether it is gated, and one of FORMATS


class Range(NamedTuple):
    first_m: int
    last_m: int
    config: GemmConfig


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


def _parse_range(row: Any, operands: Operands) -> Range:
    if not isinstance(row, list) or len(row) != len(_COLUMNS) or any(type(value) is not int for value in row):
        raise ValueError(f"range {reprlib.repr(row)} must be the {len(_COLUMNS)} integers {', '.join(_COLUMNS)}")
    span = Range(row[0], row[1], GemmConfig(*row[2:]))
    if not 1 <= span.first_m <= span.last_m:
        raise ValueError(f"range {row} must have 1 <= first_m <= last_m")
    if any(abs(value) > _LARGEST for value in span.config):
        raise ValueError(f"range {row} must have a config of numbers up to 2^30")
    # Format 1 asked only for a 16-bit kernel. A config that its own operands cannot run is passed over when looked up.
    if (reason := problem(span.config, operands)) and problem(span.config, operands._replace(kind=Kind.SIXTEEN_BITS)):
        raise ValueError(f"range {row}: {reason}")
    return span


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
    ranges = [_parse_range(row, Operands(FORMATS[weights], n, k)) for row in rows]
    for before, after in pairwise(ranges):
        if after.first_m <= before.last_m:
            raise ValueError(f"the range from M={after.first_m} must start after the one that ends at {before.last_m}")
    return (n, k, gated, weights), ranges


def _parse_table(document: Any) -> Table:
    if (
        not isinstance(document, dict)
        or document.get("format") not in (1, FORMAT)
        or document.get("columns") != _COLUMNS
    ):
        raise ValueError(f"this version reads only formats 1 and {FORMAT} with the columns {', '.join(_COLUMNS)}")
    if not isinstance(document.get("gpu"), str) or not isinstance(document.get("entries"), list):
        raise ValueError("gpu must be a string and entries a list")
    table = Table(document["gpu"], {})
    for number, entry in enumerate(document["entries"], 1):
        try:
            key, ranges = _parse_entry(entry, document["format"])
            if key in table.entries:
                raise ValueError("repeats an earlier entry's n, k, gated and weights")
        except ValueError as error:
            shape = f" (n={entry.get('n')}, k={entry.get('k')})" if isinstance(entry, dict) else ""
            raise ValueError(f"entry {number}{shape}: {error}") from None
        table.entries[key] = ranges
    return table


def load_table(path: Path) -> Table:
    try:
        return _parse_table(json.loads(path.read_bytes()))
    except ValueError as error:
        raise ValueError(f"tuning table {path}: {error}") from None
    except RecursionError:
        raise ValueError(f"tuning table {path}: its JSON is nested too deeply") from None


def _format_table(table: Table) -> str:
    lines = []
    for (n, k, gated, weights), ranges in sorted(table.entries.items()):
        rows = [[first_m, last_m, *config] for first_m, last_m, config in ranges]
        key = {"n": n, "k": k, "gated": gated, "weights": weights}
        lines.append(json.dumps(key | {"ranges": rows}, separators=(",", ":")))
    header = json.dumps({"format": FORMAT, "gpu": table.gpu, "columns": _COLUMNS}).removesuffix("}")
    return header + ', "entries": [\n' + ",\n".join(lines) + "\n]}\n"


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


def lookup(gpu_name: str, m: int, n: int, k: int, gated: bool, weights: str = "bf16") -> GemmConfig | None:
    """The config measured for x [m, k] and weight [n, k], from the user's table or else the shipped one.

    A process reads each table once.
    """
    user = _entries(user_table_path(gpu_name), gpu_name, bool(os.environ.get("FASTBACKEND_TUNING")))
    for entries in (user, _entries(shipped_table_path(gpu_name), gpu_name, False)):
        for first_m, last_m, config in entries.get((n, k, gated, weights), ()):
            if first_m <= m <= last_m:
                return config
    return None
