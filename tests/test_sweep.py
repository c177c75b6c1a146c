"""`fastbackend bench sweep` without a GPU: its draws, and small cases on CPU tensors and a set clock."""

import json
import multiprocessing
import os
import time
from collections import Counter
from contextlib import closing
from types import SimpleNamespace

import pytest
import torch
from test_bench import clock, cpu_commands, cpu_pool  # noqa: F401

from fastbackend.bench import cache_writes, gemm, norms, timing
from fastbackend.bench.batch import AttentionCase
from fastbackend.bench.cache_writes import CacheCase
from fastbackend.bench.experts_inputs import ExpertsCase, LayerShape
from fastbackend.bench.gemm_case import GemmCase, Variant
from fastbackend.bench.measure import Contender
from fastbackend.bench.norms import NormCase
from fastbackend.bench.shapes import Shape, layer_shapes
from fastbackend.bench.sweep import saved, stock, worker
from fastbackend.bench.sweep.draws import Case, draw_cases
from fastbackend.bench.sweep.models import DECODERS, ENCODERS
from fastbackend.bench.sweep.report import Sweep
from fastbackend.bench.sweep.run import Outcome
from fastbackend.cli import main, sweep
from fastbackend.ops import reference
from fastbackend.ops.gemm_config import FORMATS, Operands, candidates

SMALL = [GemmCase(m, Shape(64, 128)) for m in (1, 2, 3, 4)]


@pytest.fixture(scope="module")
def drawn():
    return draw_cases(1600, 0)


def works(cases, kind):
    return [case.work for case in cases if isinstance(case.work, kind)]


def test_a_seed_fixes_the_cases_whatever_their_count(drawn):
    assert draw_cases(100, 0) == drawn[:100] != draw_cases(100, 1)
    assert [case.number for case in drawn] == list(range(1, 1601))


def test_the_default_sweep_has_every_model_op_format_cache_and_mask(drawn):
    assert {case.model for case in drawn} == {*DECODERS, *ENCODERS} and len(DECODERS) >= 20
    assert {case.tp for case in drawn} == {1, 2, 4, 8}
    assert min(Counter(case.family for case in drawn).values()) >= 30
    products = works(drawn, GemmCase)
    assert len({(case.shape.weights, case.shape.gated, case.m > 128) for case in products}) == 4 * len(FORMATS)
    assert {case.variant.group_size for case in products} == {None, -1, 16, 32, 64, 128}
    assert {case.weights for case in works(drawn, ExpertsCase)} == set(FORMATS)
    assert len({case[2:] for case in works(drawn, NormCase)}) == 8
    assert len({case[4:] for case in works(drawn, CacheCase)}) == 6
    batches = works(drawn, AttentionCase)
    assert {(case.head_size, case.fp8) for case in batches} == {
        (72, False), (80, False), *((size, fp8) for size in (64, 96, 128, 256) for fp8 in (False, True))
    }  # fmt: skip
    for option in "window", "chunk", "ranges", "tree", "encoder", "sinks", "cap", "q30", "page64":
        assert any(f"@{option}" in case.name for case in batches), option
    assert any(case.prefixes for case in batches)


def test_the_library_has_a_kernel_for_every_drawn_weight(drawn):
    for case in works(drawn, GemmCase)[::3]:
        case.variant.check(case.shape)
        assert candidates(case.m, Operands(FORMATS[case.shape.weights], *case.shape[:2]), 132), case
    for case in works(drawn, ExpertsCase):
        assert LayerShape.parse(str(case.shape)) == case.shape


@pytest.mark.parametrize("name, tp", [("Llama-3.1-70B", 8), ("Llama-3.2-3B", 2), ("Qwen3-8B", 1)])
def test_the_sizes_are_those_of_the_models_config(name, tp):
    shapes, model = layer_shapes(name, tp), DECODERS[name]
    shapes["gate_up"] = shapes.pop("gate_up_fused")
    assert model.linear_layers(tp) | {"lm_head": model.lm_head(tp)} == shapes


@pytest.mark.parametrize(
    "work, first, with_compiling",
    [
        (GemmCase(1, Shape(128, 256, weights="packed")), "cublas", "cublas"),
        (GemmCase(1, Shape(128, 256, weights="fp8-block")), "cutlass", "deepgemm"),
        (GemmCase(1, Shape(128, 256, weights="int4-zeros")), "machete", "machete"),
        (GemmCase(1, Shape(128, 256, weights="int4"), Variant(32)), "marlin", "humming"),
        (GemmCase(1, Shape(192, 256, weights="int4")), "marlin", "humming"),
        (GemmCase(1, Shape(128, 256, weights="fp4")), "marlin", "humming"),
        (ExpertsCase(LayerShape(128, 128, 4, 2), 1, "packed"), "triton", "vllm"),
        (ExpertsCase(LayerShape(128, 128, 4, 2), 1, "fp4"), "marlin", "vllm"),
        (ExpertsCase(LayerShape(128, 128, 4, 2), 1, "fp8"), "vllm", "vllm"),
        (AttentionCase.parse("1x1/64"), "fa3", "fa3"),
        (AttentionCase.parse("1x1/64@fp8"), "fa3", "fa4"),
        (AttentionCase.parse("1x64/64@ranges16"), "triton", "triton"),
    ],
    ids=str,
)
def test_the_first_peer_is_stocks(work, first, with_compiling, monkeypatch):
    monkeypatch.setattr("fastbackend.bench.peers.takes_fa4", lambda case: case.fp8)
    assert [stock.stock_peers(work, compiling)[0] for compiling in (False, True)] == [first, with_compiling]


class VllmKernels:
    """Their arguments as vLLM's schemas order them, and their arithmetic."""

    def rms_norm(self, result, input, weight, epsilon):
        result.copy_(reference.rms_norm(input, weight, epsilon))

    def fused_add_rms_norm(self, input, residual, weight, epsilon):
        self.rms_norm(input, residual.add_(input), weight, epsilon)

    def static_scaled_fp8_quant(self, result, input, scale, group_shape):
        result.copy_(reference.to_e4m3(input, scale))

    def dynamic_per_token_scaled_fp8_quant(self, result, input, scale, scale_ub, block=False):
        for target, value in zip((result, scale), reference.quantize(input, block=block), strict=True):
            target.copy_(value)

    def per_token_group_fp8_quant(
        self, input, values, scales, group_size, eps, least, most, ue8m0, transposed, aligned
    ):
        assert (group_size, most, ue8m0, transposed) == (128, 448, False, scales.stride(0) == 1)
        self.dynamic_per_token_scaled_fp8_quant(values, input, scales, None, block=True)

    def fused_add_rms_norm_static_fp8_quant(self, result, input, residual, weight, scale, epsilon):
        self.static_scaled_fp8_quant(result, reference.rms_norm(residual.add_(input), weight, epsilon), scale, None)

    def rms_norm_dynamic_per_token_quant(self, result, input, weight, scale, epsilon, scale_ub, residual, block=False):
        normed = reference.rms_norm(residual.add_(input), weight, epsilon)
        self.dynamic_per_token_scaled_fp8_quant(result, normed, scale, scale_ub, block)

    def rms_norm_per_block_quant(self, result, input, weight, scale, epsilon, scale_ub, residual, size, transposed):
        assert (size, transposed) == (128, scale.stride(0) == 1)
        self.rms_norm_dynamic_per_token_quant(result, input, weight, scale, epsilon, scale_ub, residual, block=True)

    def rotary_embedding(self, positions, query, key, head_size, cos_sin_cache, is_neox):
        for heads in (rows.unflatten(1, (-1, head_size)) for rows in (query, key)):
            heads.copy_(reference.rope(heads, positions, cos_sin_cache))

    def reshape_and_cache_flash(self, key, value, key_cache, value_cache, slots, kv_cache_dtype, k_scale, v_scale):
        dtype = {"auto": key.dtype, "fp8": torch.float8_e4m3fn}[kv_cache_dtype]
        reference.write_kv(key, value, key_cache.view(dtype), value_cache.view(dtype), slots, k_scale, v_scale)


@pytest.fixture
def run_sweep(cpu_commands, monkeypatch, tmp_path):  # noqa: F811
    """Runs the command on the given cases. Its worker is a fork, which has this process's stand-ins."""
    monkeypatch.setattr(worker, "START_METHOD", "fork")
    monkeypatch.setattr(worker, "Pool", cpu_pool)
    monkeypatch.setattr(timing, "run_length", lambda *sizes: 2)
    for module in norms, cache_writes:
        monkeypatch.setattr(module, "vllm_kernels", lambda *namespace: VllmKernels())

    def run(cases, *options):
        cases = [Case(number, "gemm", "Model", 1, type(work).__name__, work) for number, work in enumerate(cases, 1)]
        for module in sweep, saved:
            monkeypatch.setattr(module, "draw_cases", lambda count, seed: cases[:count])
        status = main(["bench", "sweep", "--json", str(tmp_path / "sweep.json"), *options])
        return SimpleNamespace(status=status, **json.loads((tmp_path / "sweep.json").read_text()))

    return run


def column(result, key):
    return [case[key] for case in result.cases]


def test_every_small_kernel_and_its_peer_are_right(run_sweep, drawn):
    cases = {case[2:]: case._replace(tokens=5, width=256) for case in works(drawn, NormCase)}
    cases |= {("cache", *case[4:]): case._replace(tokens=5) for case in works(drawn, CacheCase)}
    result = run_sweep(cases.values())
    assert (column(result, "error"), column(result, "passed_over")) == ([None] * 14, [{}] * 14)
    assert column(result, "ratio") == [1] * 14


@pytest.mark.parametrize(
    "module, op, work",
    [
        (norms, "add_rms_norm", NormCase(3, 64, True, True, None)),
        (cache_writes, "rope_write_kv", CacheCase(3, 2, 1, 16, False, True, False)),
    ],
)
def test_a_small_kernel_that_skips_its_work_is_wrong(run_sweep, monkeypatch, module, op, work):
    monkeypatch.setattr(module, op, lambda *tensors, **options: tensors[:2])
    result = run_sweep([work])
    assert result.status == 1 and column(result, "error")[0].startswith("wrong output")


def test_drawn_cases_of_every_kind_run_when_they_are_cut_down(run_sweep, drawn, monkeypatch):
    def cut_down(work):
        if isinstance(work, GemmCase):
            return work._replace(m=3, shape=work.shape._replace(n=128, k=256))
        if isinstance(work, ExpertsCase):
            return work._replace(tokens=3, shape=LayerShape(128, 128, 4, 2))
        terms = "2x3/3" if work.pattern.encoder else "2x3/300"
        return AttentionCase.parse(f"{terms}@{work.name.partition('@')[2]}@2/1/{work.head_size}")

    def traits(case):
        work = case.work
        return (work.pattern, work.sinks, work.fp8) if isinstance(work, AttentionCase) else case.kind

    monkeypatch.setattr("fastbackend.bench.sweep.run.stock_peers", lambda *_: [])
    chosen = {traits(case): case.work for case in drawn if case.family in ("gemm", "experts", "attention")}
    result = run_sweep(map(cut_down, chosen.values()))
    assert set(column(result, "error")) == {None} and all(column(result, "us"))
    assert result.status == 0 and result.all is None and not result.meets_bar


def test_a_slow_case_is_measured_again_and_listed(run_sweep, clock, monkeypatch, tmp_path, capsys):  # noqa: F811
    def linear(x, weight, constant_weight):
        clock.us += len(x) == 3
        return reference.linear(x, weight)

    monkeypatch.setattr(gemm, "linear", linear)
    result = run_sweep(SMALL, "--plot", str(tmp_path / "sweep.png"))
    assert (column(result, "ratio"), column(result, "first_ratio")) == ([1, 1, 0.5, 1], [None, None, 0.5, None])
    assert result.all == {"cases": 4, "mean": pytest.approx(0.5**0.25), "worst": 0.5, "under_near": 1, "under_floor": 1}
    printed = capsys.readouterr().out
    assert "The worst:\n  0.500  #3 Model TP1: 64x128 M=3: 2.0 us, cublas 1.0" in printed and "is not met" in printed
    assert result.status == 0 and (tmp_path / "sweep.png").read_bytes().startswith(b"\x89PNG")
    assert column(run_sweep(SMALL, "--numbers", "3", "1"), "number") == [1, 3]


def refuse():
    raise ImportError("no such module")


FAULTS = {
    "no such module": refuse,
    "the process exited with status 3": lambda: os._exit(3),
    "no result in 3 s": lambda: time.sleep(60),
}


@pytest.mark.parametrize("reason", FAULTS)
def test_a_peer_that_fails_gives_way_to_its_stand_in(run_sweep, monkeypatch, reason):
    monkeypatch.setitem(gemm.GEMM_PEERS, "marlin", gemm.Peer((), lambda inputs: Contender(lambda _: FAULTS[reason]())))
    monkeypatch.setattr("fastbackend.bench.sweep.run.stock_peers", lambda *_: ["marlin", "cublas"])
    result = run_sweep(SMALL[:3], "--time-limit", "3")
    assert (result.status, column(result, "peer"), column(result, "ratio")) == (0, ["cublas"] * 3, [1] * 3)
    last = reason if reason == "no such module" else "left out after 2 faults"
    assert column(result, "passed_over") == [{"marlin": each} for each in (reason, reason, last)]


def test_a_peer_that_is_left_out_gives_no_time(run_sweep):
    result = run_sweep(SMALL[:1], "--without", "cublas")
    assert (column(result, "us"), column(result, "peer")) == ([1], [None])


@pytest.mark.parametrize(
    "fault, error", [(lambda out: os._exit(3), "exited with status 3"), (torch.neg, "wrong output")]
)
def test_a_fault_of_ours_fails_its_case_and_the_rest_go_on(run_sweep, monkeypatch, capsys, fault, error):
    def linear(x, weight, constant_weight):
        return (fault if len(x) == 2 else torch.clone)(reference.linear(x, weight))

    monkeypatch.setattr(gemm, "linear", linear)
    result = run_sweep(SMALL)
    assert (result.status, column(result, "ratio")) == (1, [1, None, 1, 1])
    assert error in result.cases[1]["error"] and "FAILED #2 Model TP1" in capsys.readouterr().out


def test_results_are_saved_as_they_come(run_sweep, monkeypatch, capsys, tmp_path):
    outcome = sweep.Runner.outcome

    def killed_at_the_third(runner, case):
        if case.number == 3:
            monkeypatch.setattr(saved, "write", lambda *_: None)
            raise KeyboardInterrupt
        return outcome(runner, case)

    monkeypatch.setattr(sweep, "_UPDATE_SECONDS", 0)
    monkeypatch.setattr(sweep.Runner, "outcome", killed_at_the_third)
    result = run_sweep(SMALL)
    assert (result.status, column(result, "number"), result.planned) == (130, [1, 2], 4)
    assert "2/4  mean 1.000" in capsys.readouterr().err and os.listdir(tmp_path) == ["sweep.json"]


def test_a_run_stops_on_time_within_a_case_and_the_next_goes_on(run_sweep, monkeypatch, capsys):
    def linear(x, weight, constant_weight):
        return faults.get(len(x), torch.clone)(reference.linear(x, weight))

    monkeypatch.setattr(gemm, "linear", linear)
    faults, start = {2: torch.neg, 3: lambda out: time.sleep(60)}, time.monotonic()
    first = run_sweep(SMALL, "--resume", "--seconds", "3")
    assert time.monotonic() - start < 20 and "2 cases are left" in capsys.readouterr().out
    assert (column(first, "ratio"), first.planned) == ([1, None], 4) and not multiprocessing.active_children()
    faults = {1: torch.neg}
    second = run_sweep(SMALL, "--resume")
    assert (second.status, second.cases[:2], column(second, "ratio")) == (1, first.cases, [1, None, 1, 1])


def test_parts_that_were_chosen_apart_add_up(run_sweep):
    run_sweep(SMALL, "--numbers", "4")
    result = run_sweep(SMALL, "--resume", "--count", "2")
    assert (column(result, "number"), result.planned) == ([4, 1, 2], 3)


def test_a_file_of_another_run_is_refused_and_kept(run_sweep, monkeypatch, capsys, tmp_path):
    def assert_refused(message, cases, *options):
        before = (tmp_path / "sweep.json").read_text()
        assert run_sweep(cases, "--resume", *options).status == 1 and message in capsys.readouterr().err
        assert (tmp_path / "sweep.json").read_text() == before

    run_sweep(SMALL[:1])
    assert_refused("was measured with seed 0, not 5", SMALL, "--seed", "5")
    assert_refused("has cases that this release does not draw", SMALL[1:])
    monkeypatch.setattr(saved, "library_path", lambda: tmp_path / "sweep.json")
    assert_refused("was measured with library", SMALL)
    (tmp_path / "sweep.json").write_text('{"cases": [{"case": "4096x4096 M=1"}]}')
    assert_refused("is not the JSON of a sweep", SMALL)


@pytest.mark.skipif(torch.cuda.is_available(), reason="the short sweep below starts one that works")
def test_a_worker_in_a_fresh_interpreter_reports_that_it_has_no_gpu():
    with closing(worker.Worker(5)) as fresh, pytest.raises(RuntimeError, match="cannot use the GPU"):
        fresh.measure(1, SMALL[0], [], timing.QUICK)


@pytest.mark.parametrize(
    "unusual, met",
    [
        ([{"peer_us": 0.95}] * 100, True),
        ([{"peer_us": 0.85}] * 15, True),
        ([{"peer_us": 0.94}] * 16, False),
        ([{"peer_us": 0.84}], False),
        ([{"peer_us": None}], False),
        ([{"peer_us": 2, "error": "wrong"}], False),
    ],
)
def test_the_bar(unusual, met):
    outcomes = [Outcome(None, us=1, **fields) for fields in unusual + [{"peer_us": 1.2}] * (1500 - len(unusual))]
    assert Sweep({}, 1500, outcomes).meets_bar() == met


def test_cases_are_listed_without_a_gpu_and_bad_choices_refused(capsys):
    assert main(["bench", "sweep", "--list", "--count", "60", "--only", "gemm"]) == 0
    lines = capsys.readouterr().out.splitlines()
    assert len(lines) == sum(case.family == "gemm" for case in draw_cases(60, 0))
    for options, message in [
        ("--count 100001", "--count must be at most 100000"),
        ("--time-limit 86401", "--time-limit must be at most 86400"),
        ("--resume", "--resume needs --json"),
    ]:
        assert main(f"bench sweep {options}".split()) == 1 and message in capsys.readouterr().err


@pytest.mark.gpu
@pytest.mark.hopper
def test_a_short_sweep_is_right_on_the_gpu(tmp_path):
    assert main(f"bench sweep --count 60 --only gemm norm cache --json {tmp_path / 'sweep.json'}".split()) == 0
    assert json.loads((tmp_path / "sweep.json").read_text())["all"]["cases"] > 0
