"""Models of the kernels' barrier protocols, of which spin tries every interleaving."""

import re
import subprocess

import pytest

from .sources import HERE, planted

MODELS = HERE / "models"
HANG, RACE = "invalid end state", "assertion violated"


def first_error(models, model, folder, sizes, *flags):
    def run(*command):
        return subprocess.run(command, cwd=folder, check=True, capture_output=True, text=True).stdout

    run("spin", *(f"-D{name}={size}" for name, size in sizes.items()), "-a", models / f"{model}.pml")
    run("cc", "-O1", "-w", "-DSAFETY", "-DNOREDUCE", "-DCOLLAPSE", "-DMEMLIM=2048", "pan.c", "-o", "pan")
    report = run("./pan", "-m200000", "-b", "-n", *flags)
    if error := re.search(r"^pan:1: (.*)", report, re.MULTILINE):
        return error[1]
    assert "errors: 0" in report and "Search not completed" not in report, report
    return None


@pytest.mark.parametrize(
    ("model", "sizes"),
    [
        ("gemm", {"UNITS": 6, "STEPS": 1}),
        ("gemm", {"UNITS": 6, "STEPS": 3}),
        ("tickets", {}),
        ("attention", {"ITEMS": 2, "STEPS": 3}),
        ("attention", {"ITEMS": 3, "STEPS": 1}),
    ],
    ids=str,
)
def test_no_interleaving_hangs_or_races(tmp_path, model, sizes):
    assert first_error(MODELS, model, tmp_path, sizes) is None


BUGS = {
    "a role is not waited for before the next answer": ("gemm", "ROLES - 1);", "ROLES - 2);", RACE),
    "the peer expects no answer": ("gemm", "arrive_expecting(cta[1].ticket_full, 1);", "", HANG),
    "the peer's bytes are not waited for": ("gemm", "STAGES)], 2)", "STAGES)], 1)", RACE),
    "a request follows a refusal": ("tickets", ":: answer != PAST_END -> break", ":: answer == ITEM -> break", RACE),
    "the answers' parity is stuck": ("tickets", "answers = !answers;", "", RACE),
    "the loader never wants an item": ("tickets", "-> arrive(wants_item)", "-> skip", HANG),
    "PV does not wait for the rescale": ("attention", "expect(early_ready[1], 2);", "", RACE),
    "PV does not wait for the last weights": ("attention", "wait(late_ready[half], parity[half]);", "", RACE),
    "the output is read early": ("attention", "wait(output_ready[half], outputs[half]);", "", RACE),
    "the CTA leaves before its MMAs end": ("attention", "wait(drained, 0);", "", RACE),
    "a half without rows waits for scores": ("attention", ":: half < item.halves ->", ":: half < 2 ->", HANG),
}


@pytest.mark.parametrize("bug", BUGS)
def test_planted_bug_is_found(tmp_path, bug):
    model, good, bad, error = BUGS[bug]
    models = planted(MODELS, tmp_path / "models", (f"{model}.pml", good, bad))
    ignore_the_other_kind = "-A" if error == HANG else "-E"
    found = first_error(models, model, tmp_path, {"UNITS": 3, "ITEMS": 2, "STEPS": 2}, ignore_the_other_kind)
    assert found and found.startswith(error)
