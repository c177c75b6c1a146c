"""Tuning tables of format 1. `table.json` is the H100's as the first release (commit 71c63ff) wrote and shipped it."""

import json
import shutil
from itertools import product
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from fastbackend.ops import gemm_choice, tuning
from fastbackend.ops.gemm_config import GemmConfig, Kind, Operands, problem
from fastbackend.ops.linear import run_gemm

TABLE = Path(__file__).with_name("table.json")
DOCUMENT = json.loads(TABLE.read_text())
# That release's kernels: the rows of a tile, and its tokens.
TILES = {64: [8, *range(16, 129, 16)], 128: [8, *range(16, 257, 16)], 192: range(64, 193, 16), 256: range(64, 129, 16)}


def first_configs():
    """Every config that it accepted, with the shallowest and the deepest ring."""
    for rows, room in ((rows, room) for rows, sizes in TILES.items() for room in sizes):
        staging = 2 * (rows // 64) * (64 if room > 224 else min(room, 32)) * 128
        for tokens, multicast in product([room, room - 8] if room >= 64 else [room], (0, 1, 2, 3, 4, 6)):
            sharers = (4 if multicast & 4 else 1 + (multicast & 1)) * (2 if multicast & 2 else 1)
            for splits in range(1, 8 // sharers + 1):
                deepest = min(16, (227 * 1024 - 272 - staging * (splits == 1)) // (128 * (rows + room)))
                yield from (GemmConfig(rows, tokens, splits, multicast, stages) for stages in (2, deepest))
    yield from (GemmConfig(128, 128, 1, 0, 4, tail) for tail in [*TILES[128], *range(56, 256, 16)])


def test_every_config_of_that_release_still_runs():
    operands = Operands(Kind.SIXTEEN_BITS, 4096, 4096)
    assert {config: reason for config in first_configs() if (reason := problem(config, operands))} == {}


@pytest.mark.parametrize("variable", ["FASTBACKEND_TUNING", "XDG_CONFIG_HOME", "HOME"])
def test_serving_finds_the_table_and_uses_every_range(variable, tmp_path, monkeypatch):
    path = tmp_path / ".config" / "fastbackend" / "gemm" / "h100-80gb-hbm3.json"
    path.parent.mkdir(parents=True)
    shutil.copy(TABLE, path)
    places = {"FASTBACKEND_TUNING": path, "XDG_CONFIG_HOME": tmp_path / ".config", "HOME": tmp_path}
    for name in places:
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv(variable, str(places[variable]))
    monkeypatch.setattr(tuning, "_SHIPPED", tmp_path / "none")
    gpu = SimpleNamespace(name=DOCUMENT["gpu"], multi_processor_count=132)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: gpu)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 0))

    passed_over = []
    for entry in DOCUMENT["entries"]:
        operands = Operands(Kind.E4M3 if "fp8" in entry else Kind.SIXTEEN_BITS, entry["n"], entry["k"])
        for first, last, *config in entry["ranges"]:
            chosen = {gemm_choice.best_config(m, operands, entry["gated"], 0, True) for m in (first, last)}
            passed_over += [(operands, config)] * (chosen != {tuple(config)})
    assert passed_over == []
    assert path.read_bytes() == TABLE.read_bytes()


def test_tuning_into_the_table_keeps_its_entries(tmp_path):
    path = Path(shutil.copy(TABLE, tmp_path))
    new = {(64, 64, False, "int4"): [tuning.Range(1, 8, GemmConfig(64, 8, 1, 0, 4))]}
    tuning.merge_table(path, DOCUMENT["gpu"], new)
    assert tuning.load_table(path).entries == tuning.load_table(TABLE).entries | new


@pytest.mark.gpu
@pytest.mark.hopper
def test_its_configs_give_the_right_products():
    x, weight = (torch.randn(rows, 2048, dtype=torch.bfloat16, device="cuda") for rows in (300, 2048))
    wanted = x.float() @ weight.float().T
    for config in {GemmConfig(*row[2:]) for entry in DOCUMENT["entries"] for row in entry["ranges"]}:
        out = torch.full_like(wanted, torch.nan, dtype=x.dtype)
        run_gemm(x, weight, None, 0, False, True, out, config)
        torch.testing.assert_close(out.float(), wanted, rtol=0.01, atol=0.05, msg=str(config))
