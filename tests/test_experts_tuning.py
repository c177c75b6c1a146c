"""Tuning layers of experts: the table, the search, and the op that reads the result. Times come from a set clock."""

import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from test_bench import clock, cpu_commands  # noqa: F401

from fastbackend.bench import timing
from fastbackend.bench.experts_inputs import LayerShape
from fastbackend.bench.experts_shapes import experts_format, experts_shape
from fastbackend.cli import main
from fastbackend.ops import experts_config
from fastbackend.ops.experts import _plan, run_experts
from fastbackend.ops.experts_config import EXPERTS_FORMATS, ExpertsConfig
from fastbackend.ops.gemm_config import Kind, Operands
from fastbackend.ops.tuning import ExpertsKey, Range, load_table, lookup_experts, merge_table
from fastbackend.tune import experts as tuner

GPU = "Test GPU"
KEY = ExpertsKey(8, 128, 64, "bf16")
UP, DOWN = Operands(Kind.SIXTEEN_BITS, 128, 128), Operands(Kind.SIXTEEN_BITS, 128, 64)
SOUND = ExpertsConfig(16, 64, 7, False, 64, 9, False)


@pytest.fixture
def table(tmp_path, monkeypatch):
    monkeypatch.setenv("FASTBACKEND_TUNING", str(tmp_path / "table.json"))
    monkeypatch.setattr(timing, "run_length", lambda *sizes: 4)
    return tmp_path / "table.json"


def test_a_table_of_the_first_release_keeps_every_range_when_experts_are_added(table):
    shutil.copy(Path(__file__).with_name("data") / "format-1-table.json", table)
    old = json.loads(table.read_text())
    stored = {(e["n"], e["k"], e["gated"], "fp8" if e.get("fp8") else "bf16"): e["ranges"] for e in old["entries"]}
    assert old["format"] == 1 and {key[3] for key in stored} == {"bf16", "fp8"}

    def rows():
        return {key: [[a, b, *config] for a, b, config in spans] for key, spans in load_table(table).entries.items()}

    assert rows() == stored
    merge_table(table, old["gpu"], {KEY: [Range(1, 8, SOUND)]})
    assert rows() == stored | {KEY: [[1, 8, *SOUND]]}


def test_the_op_takes_the_config_for_the_pairs_that_reach_its_experts(table, monkeypatch):
    merge_table(table, GPU, {KEY: [Range(9, 16, SOUND)]})
    gpu = SimpleNamespace(name=GPU, multi_processor_count=132)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: gpu)

    def config(tokens, all_experts=8, layer=(0, 0, 0, 0, 8, 64)):
        return _plan.__wrapped__(torch.Size((tokens, 2)), 128, all_experts, layer, None, None, 0)[1]

    assert [config(tokens) == SOUND for tokens in (4, 5, 8, 9)] == [False, True, True, False]
    assert config(32, all_experts=32) == SOUND
    assert config(8, layer=(Kind.INT4, 64, Kind.INT4, 64, 8, 64)) != SOUND
    assert type(config(8).up_half_sm) is bool


@pytest.mark.parametrize(
    ("tokens", "inner", "count", "all_experts", "unsorted"),
    [
        (1, 768, 128, 128, True),
        (1, 768, 16, 128, True),
        (2, 64, 256, 256, True),  # 15 us on an H200, and 41 with the sort
        (8, 64, 256, 256, True),
        (16, 64, 256, 256, False),
        (2, 64, 32, 256, False),
        (4, 768, 128, 128, False),  # 60 us, and 58 with the sort
    ],
)
def test_few_tokens_of_small_experts_skip_the_sort(table, monkeypatch, tokens, inner, count, all_experts, unsorted):
    gpu = SimpleNamespace(name=GPU, multi_processor_count=132)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: gpu)
    merge_table(table, GPU, {})
    layer = Kind.LOSSLESS, 0, Kind.LOSSLESS, 0, count, inner
    _, config = _plan.__wrapped__(torch.Size((tokens, 8)), 2048, all_experts, layer, None, None, 0)
    assert (config.tokens == experts_config.UNSORTED) == unsorted


def test_a_config_that_the_second_weight_cannot_run_is_passed_over(table):
    wide = experts_config.choose(8, 8, UP, DOWN, 132, experts_config.widths(UP, DOWN)[-1])
    merge_table(table, GPU, {KEY: [Range(1, 8, wide)]})
    assert lookup_experts(GPU, 8, 8, UP, DOWN) == wide
    assert lookup_experts(GPU, 8, 8, UP, DOWN._replace(kind=Kind.LOSSLESS)) is None


@pytest.mark.parametrize("kind", EXPERTS_FORMATS.values(), ids=EXPERTS_FORMATS)
def test_every_config_that_the_search_can_reach_is_sound(kind):
    up, down = Operands(kind, 1536, 2048), Operands(kind, 2048, 768)
    for width in experts_config.widths(up, down):
        chosen = experts_config.choose(4096, 128, up, down, 132, width)
        ups, downs = (list(experts_config.launches(operands, width, 132)) for operands in (up, down))
        assert chosen[1:4] in ups and chosen[4:] in downs
        assert not any(experts_config.problem(ExpertsConfig(width, *a, *b), up, down) for a in ups for b in downs)


@pytest.mark.parametrize(
    "damage, message",
    [
        ({"ranges": [[1, 8, 17, 64, 7, 0, 64, 9, 0]]}, "no kernel for tiles of 64 by 17"),
        ({"ranges": [[1, 8, 16, 64, 0, 0, 64, 9, 0]]}, "1 to 4096 CTAs"),
        ({"ranges": [[1, 8, 16, 64, 7, 2, 64, 9, 0]]}, "half_sm must be 0"),
        ({"ranges": [[1, 8, 16]]}, "integers first_pairs"),
        ({"inner": 1}, "multiples of 8"),
        ({"experts": "8"}, "must be integers"),
        ({"weights": "int3"}, "exactly the fields"),
    ],
)
def test_a_damaged_entry_is_named(table, damage, message):
    merge_table(table, GPU, {KEY: [Range(1, 8, SOUND)]})
    document = json.loads(table.read_text())
    document["experts"][0] |= damage
    table.write_text(json.dumps(document))
    with pytest.raises(ValueError, match=rf"experts entry 1 \(hidden=128, inner=\d+\): .*{message}"):
        load_table(table)


@pytest.mark.usefixtures("cpu_commands")
@pytest.mark.parametrize("fault", [None, "bits", "launch"])
def test_tune_finds_the_width_and_both_launches_and_drops_what_fails(table, request, monkeypatch, tmp_path, fault):
    clock = request.getfixturevalue("clock")  # noqa: F811
    untuned = experts_config.choose(16, 8, UP, DOWN, 132, unsorted=True)
    width = next(width for width in experts_config.widths(UP, DOWN) if width > untuned.tokens)
    start = experts_config.choose(16, 8, UP, DOWN, 132, width)
    up = next(launch for launch in experts_config.launches(UP, width, 132) if launch != start[1:4])
    down = next(launch for launch in experts_config.launches(DOWN, width, 132) if launch != start[4:])

    def timed(*arguments, config):
        clock.us += 99 - 20 * (config.tokens == width) * (1 + (config[1:4] == up) + (config[4:] == down))
        faulty = config.tokens == width and config[4:] == down
        if faulty and fault == "launch":
            raise ValueError("too much shared memory")
        return run_experts(*arguments, config=config) * (1.01 if faulty and fault == "bits" else 1)

    monkeypatch.setattr(tuner, "run_experts", timed)
    dump = tmp_path / "all.json"
    assert main(f"tune --layers 128/64/8/2 -m 8 --json {dump}".split()) == bool(fault)
    best = ExpertsConfig(width, *up, *(start[4:] if fault else down))
    assert [lookup_experts(GPU, pairs, 8, UP, DOWN) for pairs in (8, 9, 16, 17)] == [None, best, best, None]
    rows = json.loads(dump.read_text())["experts"]
    assert (rows[0]["config"], rows[0]["final_us"]) == (untuned._asdict(), pytest.approx(100))


@pytest.mark.usefixtures("cpu_commands")
@pytest.mark.parametrize(
    "quantization, option, formats",
    [
        (None, "--weights packed", ["packed"]),
        ({"quant_method": "mxfp4"}, "", ["fp4"]),
        ({"quant_method": "fp8"}, "", ["fp8", "fp8-block"]),
    ],
)
def test_tune_takes_a_models_experts_in_their_own_format(table, tmp_path, quantization, option, formats):
    sizes = {"hidden_size": 128, "num_attention_heads": 2, "intermediate_size": 128, "vocab_size": 64}
    sizes |= {"num_local_experts": 4, "num_experts_per_tok": 2, "quantization_config": quantization}
    (tmp_path / "config.json").write_text(json.dumps(sizes))
    assert main(f"tune {tmp_path} --tp 2 -m 1 --candidates 1 {option}".split()) == 0
    found = {key: spans for key, spans in load_table(table).entries.items() if isinstance(key, ExpertsKey)}
    assert list(found) == [ExpertsKey(4, 128, 64, weights) for weights in formats]
    assert all([span[:2] for span in spans] == [(1, 2)] for spans in found.values())


@pytest.mark.parametrize(
    "kind, shape",
    [
        ("qwen3_moe", "2048/768/128/8"),
        ("qwen3_5_moe", "2048/512/256/8"),
        ("mixtral", "4096/14336/8/2"),
        ("llama4", "5120/8192/16/1"),
        ("gpt_oss", "2880/2880/128/4"),
        ("deepseek_v3", "7168/2048/256/8"),
        ("llama", None),
    ],
)
def test_each_familys_config_gives_its_layer(tmp_path, kind, shape):
    from transformers import AutoConfig

    AutoConfig.for_model(kind).save_pretrained(tmp_path)
    assert experts_shape(str(tmp_path)) == (shape and LayerShape.parse(shape))
    assert experts_format(str(tmp_path)) == "bf16"
    if shape:
        with pytest.warns(UserWarning, match="not both multiples of 32: name them with --layers"):
            assert experts_shape(str(tmp_path), 1024) is None


def test_a_config_is_trusted_only_close_to_where_it_was_measured():
    spans = tuner.pair_ranges(dict.fromkeys((1, 8, 100, 8192), SOUND), k=4)
    assert [span[:2] for span in spans] == [(1, 4), (17, 32), (385, 400), (24577, 32768)]


@pytest.mark.usefixtures("cpu_commands", "table")
def test_bench_reports_skewed_routing_apart_from_uniform(tmp_path):
    assert main(f"bench experts --layers 128/96/8/2 -m 3 --json {tmp_path}/out.json --peers".split()) == 0
    assert [case["group"] for case in json.loads((tmp_path / "out.json").read_text())["cases"]] == [
        "small",
        "small, skewed",
    ]


@pytest.mark.gpu
@pytest.mark.hopper
@pytest.mark.parametrize("weights", ["bf16", "fp8", "fp4"])
def test_no_config_fails_on_a_gpu(table, weights):
    assert main(f"tune --layers 1024/512/32/4 -m 2 512 --weights {weights}".split()) == 0
    assert load_table(table).entries[ExpertsKey(32, 1024, 512, weights)]
