"""A sweep's JSON file, from which a later run can go on."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import fields
from hashlib import sha256
from importlib.metadata import distributions
from pathlib import Path
from typing import Any

from fastbackend.bench.sweep.draws import MOST_CASES, draw_cases
from fastbackend.bench.sweep.report import Spread, Sweep
from fastbackend.bench.sweep.run import Outcome
from fastbackend.ops.library import library_path


def versions() -> dict[str, str | None]:
    """Our library goes by its digest, since a rebuild keeps the version."""
    found = {name: next((each.version for each in distributions(name=name)), None) for name in ("torch", "vllm")}
    return found | {"library": sha256(library_path().read_bytes()).hexdigest()[:12]}


def _figures(outcomes: Sequence[Outcome]) -> dict[str, Any] | None:
    return spread._asdict() if (spread := Spread.of(outcomes)) else None


def write(sweep: Sweep, path: Path) -> None:
    cases = [
        vars(outcome)
        | {name: getattr(outcome.case, name) for name in ("number", "family", "kind", "model", "tp")}
        | {"case": str(outcome.case.work), "ratio": outcome.ratio}
        for outcome in sweep.outcomes
    ]
    kinds = {kind: _figures(outcomes) for kind, outcomes in sweep.by_kind().items()}
    summary = {"planned": sweep.planned, "meets_bar": sweep.meets_bar(), "all": _figures(sweep.outcomes)}
    text = json.dumps(sweep.settings | summary | {"kinds": kinds, "cases": cases}, indent=1) + "\n"
    if path.exists() and not path.is_file():  # such as a pipe
        path.write_text(text)
        return
    # A run that is killed as it writes must not lose what the file had.
    draft = (path := path.resolve()).with_name(f".{path.name}.part")
    draft.write_text(text)
    draft.replace(path)


def read(path: Path, settings: Mapping[str, Any]) -> list[Outcome]:
    """The outcomes of an earlier run with the same settings."""
    try:
        stored = json.loads(path.read_text())
        rows = {row["number"]: row for row in stored["cases"]}
        differences = [f"{name} {stored[name]}, not {now}" for name, now in settings.items() if stored[name] != now]
        cases = draw_cases(min(max(rows, default=0), MOST_CASES), settings["seed"])
        outcomes = [
            Outcome(case, *(row[each.name] for each in fields(Outcome)[1:]))
            for case in cases
            if (row := rows.get(case.number)) and row["case"] == str(case.work)
        ]
    except (ValueError, KeyError, TypeError) as error:
        raise ValueError(f"--resume: {path} is not the JSON of a sweep") from error
    if differences:
        raise ValueError(f"--resume: {path} was measured with {'; '.join(differences)}")
    if len(outcomes) < len(rows):
        raise ValueError(f"--resume: {path} has cases that this release does not draw")
    return outcomes
