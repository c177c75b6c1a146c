"""The benchmarks and the tuner. Without a GPU they run on CPU tensors, with graphs and events that keep a set clock."""

import json
from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import save_file

from fastbackend.bench import batch, gemm, gemm_peers, peers, timing
from fastbackend.bench.batch import AttentionCase, Batch
from fastbackend.bench.gemm_case import GemmCase, Variant
from fastbackend.bench.gemm_draws import random_cases
from fastbackend.bench.gemm_inputs import GemmInputs, NarrowWeight
from fastbackend.bench.measure import OURS, Contender, Measurement, Result, measure, mismatch
from fastbackend.bench.pool import Pool
from fastbackend.bench.report import Report
from fastbackend.bench.roofs import Roofs
from fastbackend.bench.shapes import Shape, layer_shapes
from fastbackend.cli import bench, common, main, tune
from fastbackend.ops import invariance, reference, tuning
from fastbackend.ops.gemm_config import GemmConfig
from fastbackend.tune import tuner

CASE = GemmCase(4, Shape(64, 128))
FIRST, SECOND, THIRD, FOURTH = (GemmConfig(*[size] * len(GemmConfig._fields)) for size in (32, 64, 128, 256))


class CpuPool(Pool):
    """On a CPU, torch 2.11 draws one bf16 value in 256 as zero, and such a matrix would not pack."""

    def _draw(self, elements, fp8):
        return super()._draw(elements, fp8) if fp8 else (self.std * torch.randn(elements)).bfloat16()


def cpu_pool(std):
    return CpuPool(std, "cpu", 1 << 15)


def silu_and_mul(both):
    gate, up = both.chunk(2, dim=-1)
    return F.silu(gate) * up


@pytest.fixture
def clock(monkeypatch):
    """Each call in a graph takes 1 us, and whatever it adds to `clock.us` itself."""
    clock = SimpleNamespace(us=0)

    def capture(call, count):
        output = call(count - 1)

        def replay():
            for index in range(count):
                clock.us += 1
                result = call(index)
            if torch.is_tensor(output):
                output.copy_(result)

        return timing.Graph(replay, count, output)

    class Event(SimpleNamespace):
        def record(self):
            self.us = clock.us

        def synchronize(self):
            pass

        def elapsed_time(self, end):
            return (end.us - self.us) / 1e3

    monkeypatch.setattr(timing, "capture", capture)
    monkeypatch.setattr(torch.cuda, "Event", Event)
    return clock


@pytest.fixture
def cpu_commands(clock, monkeypatch):
    for command in (common, tune):
        monkeypatch.setattr(command, "require_gpu", lambda: "Test GPU")
    for command in (bench, tune):
        monkeypatch.setattr(command, "Pool", cpu_pool)
    monkeypatch.setattr(bench, "measure_roofs", lambda pool: Roofs(800, 3000))
    monkeypatch.setattr(gemm_peers, "_silu_and_mul", lambda: silu_and_mul)
    monkeypatch.setattr(peers, "sdpa_kernel", lambda backend: nullcontext())
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda: SimpleNamespace(multi_processor_count=132))


@pytest.fixture
def kernels(clock, monkeypatch):
    """THIRD is the fastest config but writes nothing, FOURTH cannot launch, and SECOND narrowly beats FIRST."""

    def run_gemm(x, weight, bias, gate, constant_weight, after_gemm, out, config):
        if config == FOURTH:
            raise ValueError("too much shared memory")
        clock.us += {FIRST: 102, SECOND: 99, THIRD: 9}[config]
        if config != THIRD:
            out.copy_(reference.linear(x, weight))

    monkeypatch.setattr(tuner, "run_gemm", run_gemm)
    monkeypatch.setattr(tuning, "problem", lambda config, operands: None)
    monkeypatch.setattr(tune, "candidates", lambda *problem: [FIRST, SECOND, THIRD, FOURTH])


def test_a_gpu_that_slows_down_favours_neither_side(clock):
    def call(_):
        clock.us += 100 + clock.us / 50

    times = timing.time_in_turn({"first": call, "second": call}, 1)
    assert times["first"] > 120
    assert times["first"] == pytest.approx(times["second"], rel=0.005)


def test_a_run_of_short_calls_still_outgrows_the_l2():
    assert timing.run_length(2 << 20, 2 << 20, run_us=10) * (2 << 20) >= 4 * timing.L2_BYTES


def test_copies_are_disjoint_and_aligned_and_the_pool_grows():
    pool = cpu_pool(1)
    copies = pool.copies(1000, 30, 40)
    starts = [copy.data_ptr() - copies.data_ptr() for copy in copies]
    assert starts == list(range(0, 21 * 3072, 3072))
    assert pool.copies(3, 30, 40).shape == (3, 30, 40)
    assert pool.copies(3, 300, 400).shape == (1, 300, 400)


@pytest.mark.parametrize("error", [0.2, torch.nan, torch.inf])
def test_the_check_allows_rounding_but_not_one_wrong_element(error):
    expected = torch.randn(8, 256).clamp(-3, 3)
    output = expected.bfloat16()
    assert mismatch(output, expected) is None
    output[5, 7] += error
    assert "1 of 2048 elements: [5, 7]" in mismatch(output, expected)


@pytest.mark.parametrize(("dtype", "lost", "held"), [(torch.bfloat16, -2.662e-44, 1e-36), (torch.float16, 2e-8, 1e-6)])
def test_the_check_allows_zero_only_for_what_underflows(dtype, lost, held):
    """As in a row of attention whose sink outweighs every key."""
    zeros = torch.zeros(2, 64, dtype=dtype)
    assert mismatch(zeros, torch.full((2, 64), lost)) is None
    assert "128 of 128" in mismatch(zeros, torch.full((2, 64), held))


def test_the_check_allows_a_negligible_error_only_if_asked():
    zeros = torch.zeros(2, 64, dtype=torch.bfloat16)
    assert "128 of 128" in mismatch(zeros, torch.full((2, 64), -1.39e-35))
    assert mismatch(zeros, torch.full((2, 64), -1.39e-35), negligible=2**-30) is None
    assert "128 of 128" in mismatch(zeros, torch.full((2, 64), 1e-8), negligible=2**-30)


@pytest.mark.parametrize("size", [1e-30, 1, 1e30])
def test_the_check_is_as_strict_at_any_size(size):
    expected = torch.tensor([[size, -size, size, 0]])
    assert mismatch(expected + 0.01 * size, expected) is None
    assert "4 of 4" in mismatch(expected + 0.1 * size, expected)


def test_absent_and_wrong_peers_get_a_reason_and_no_ratio(clock):
    def refuses():
        raise NotImplementedError("head size 96\nlong details")

    inputs = GemmInputs(CASE, cpu_pool(0.02))
    right_once = inputs.expected()
    makers = {
        OURS: lambda: gemm_peers.cublas(inputs),
        "absent": refuses,
        "writes nothing": lambda: Contender(lambda _: right_once),
        "never rotates": lambda: Contender(lambda _: reference.linear(inputs.x, inputs.weights[0])),
    }
    result = Result("group", "case", 1, 1, measure(inputs, makers))
    assert [(measured.error or "")[:12] for measured in result.measurements.values()] == [
        "", "head size 96", "wrong output", "wrong output",
    ]  # fmt: skip
    assert [result.ratio(name) for name in makers] == [1, None, None, None]


def test_a_group_has_the_geometric_mean_and_the_worst_case():
    results = [
        Result(group, case, 1, 1, {OURS: Measurement(10), "peer": Measurement(us)})
        for group, case, us in [("small", "a", 80), ("small", "b", 5), ("small", "c", None), ("large", "d", 10)]
    ]
    assert Report("", "", Roofs(1, 1), results).summaries() == [
        ("small", "peer", 2, pytest.approx(2), 0.5, "b"),
        ("large", "peer", 1, 1, 1, "d"),
    ]


def test_the_roof_that_bounds_the_work_sets_its_unit_and_share():
    roofs = Roofs(tflops=800, gbps=3000)
    assert (roofs.rate(10**6, 15 * 10**6, 10), roofs.share(10**6, 15 * 10**6, 10)) == ("1500 GB/s", 0.5)
    assert (roofs.rate(2 * 10**9, 10**6, 10), roofs.share(2 * 10**9, 10**6, 10)) == ("200 TFLOP/s", 0.25)


def test_attention_counts_only_visible_keys():
    case = AttentionCase.parse("2x1/10+1x3/5", heads=4, kv_heads=2, head_size=64)
    assert case.flops == 4 * 4 * 64 * (10 + 10 + 3 + 4 + 5)
    assert case.traffic == 2 * 2 * 64 * (25 * 2 + 5 * 4)


def test_the_reference_in_pieces_equals_the_whole(monkeypatch):
    monkeypatch.setattr(batch, "_REFERENCE_QUERIES", 8)
    data = Batch(AttentionCase.parse("2x1/33+1x21/50", 2, 1, 16), cpu_pool(1))
    whole, _ = reference.paged_attention(
        data.q.float(), data.k_caches[-1], data.v_caches[-1], data.block_table, data.query_start, data.seq_lens
    )
    torch.testing.assert_close(data.expected(), whole)


def test_bench_gemm_writes_tables_json_and_a_plot(cpu_commands, tmp_path, capsys):
    figures, plot = tmp_path / "gemm.json", tmp_path / "gemm.png"
    assert main(f"bench gemm --shapes 64x128 64x128:gated -m 1 256 --json {figures} --plot {plot}".split()) == 0
    assert "gated_linear, M > 128" in capsys.readouterr().out
    assert [case["ratios"] for case in json.loads(figures.read_text())["cases"]] == [{"cublas": 1}] * 4
    assert plot.read_bytes().startswith(b"\x89PNG")


@pytest.fixture
def machete(monkeypatch):
    """Its arguments as vLLM's sources describe them, and its arithmetic."""

    def prepack(words, dtype, kind, scale_dtype):
        assert words.dtype == torch.int32 and words.stride(0) == 1
        return words.contiguous()

    def multiply(x, words, kind, out_dtype, scales, zeros, group_size, *unused):
        assert group_size in (-1, 64, 128) and scales.is_contiguous() and kind == (zeros is not None)
        codes = (words[:, None] >> torch.arange(0, 32, 4)[:, None] & 15).flatten(0, 1)
        groups = codes.unflatten(0, (-1, len(codes) if group_size == -1 else group_size))
        weight = (groups - 8) * scales[:, None] if zeros is None else groups * scales[:, None] + zeros[:, None]
        return reference.linear(x, weight.flatten(0, 1).T)

    kernels = SimpleNamespace(machete_prepack_B=prepack, machete_mm=multiply)
    monkeypatch.setattr(gemm_peers, "vllm_kernels", lambda: kernels)
    monkeypatch.setattr(gemm_peers, "_machete_type", int)


@pytest.mark.parametrize(
    "options, peers, bits",
    [
        ("bf16 --fp16 --bias", "cublas", 16),
        ("packed --escapes 1e-3 --bias", "cublas plain", 12),
        ("int4", "machete", 4),
        ("int4 --group-size 32 --fp16", "machete", 4),
        ("int4-zeros --group-size row --bias", "machete", 4),
        ("int4-zeros --group-size 64", "machete", 4),
        ("fp4", "machete int4", 4),
        ("fp4 --group-size 32 --fp16 --bias", "machete int4", 4),
    ],
)
def test_every_format_and_its_peers_give_the_right_output(cpu_commands, machete, tmp_path, options, peers, bits):
    figures = tmp_path / "gemm.json"
    command = f"bench gemm --shapes 128x512 128x512:gated -m 3 --json {figures} --weights {options} --peers {peers}"
    assert main(command.split()) == 0
    for case in json.loads(figures.read_text())["cases"]:
        assert case["ratios"] == dict.fromkeys(peers.split(), 1), case
        assert bits < 8 * case["traffic"] / (128 * 512) < bits + 3


@pytest.mark.parametrize("weights, group_size", [("int4", 128), ("int4-zeros", 32), ("fp4", 16), ("fp4", 32)])
def test_four_bit_weights_are_the_normal_matrix_rounded(weights, group_size):
    narrow = NarrowWeight(Shape(64, 256, weights=weights), Variant(group_size), cpu_pool(0.02))
    values = narrow.quantized.values()
    assert 0.05 < (values - narrow.plain).norm() / values.norm() < 0.13
    torch.testing.assert_close(narrow.packed.unpack(), values.bfloat16())


def test_packed_copies_are_disjoint_and_hold_the_escapes_asked_for():
    case = GemmCase(1, Shape(256, 1024, weights="packed"), Variant(escapes=1e-3))
    inputs = GemmInputs(case, CpuPool(1, "cpu", 1 << 20))
    assert len({weight.data.data_ptr() for weight in inputs.weights}) == inputs.count >= 4
    last = inputs.weights[-1]
    assert not last.is_plain and torch.equal(last.unpack(), inputs.plain_weights[-1])
    assert (last.unpack().abs() < 2**-21).float().mean() == pytest.approx(1e-3, rel=0.3)


def test_a_seed_draws_the_same_sizes_in_every_format_and_all_variants():
    int4, packed = (random_cases(200, 1, weights, Variant(), [], None) for weights in ("int4", "packed"))
    assert [(case.m, *case.shape[:3]) for case in int4] == [(case.m, *case.shape[:3]) for case in packed]
    assert int4 != random_cases(200, 2, "int4", Variant(), [], None)
    for case in int4 + packed:
        case.variant.check(case.shape)
    both = {False, True}
    assert [set(values) for values in zip(*(case.variant for case in int4), strict=True)] == [
        {-1, 32, 64, 128}, {0}, both, both,
    ]  # fmt: skip
    assert {case.variant.escapes for case in packed} == {0, 1e-3}


@pytest.mark.parametrize(
    ("weights", "bits"), [("bf16", 16), ("fp8", 8), ("fp8-block", 8), ("packed", 12), ("int4-zeros", 4), ("fp4", 4)]
)
def test_bench_experts_counts_only_the_experts_that_are_chosen(cpu_commands, monkeypatch, tmp_path, weights, bits):
    monkeypatch.setattr(timing, "run_length", lambda *sizes: 4)
    figures = tmp_path / "experts.json"
    command = f"bench experts --layers 128/64/8/2 -m 3 --skew 1000 --json {figures} --weights {weights} --peers"
    assert main(command.split()) == 0
    [case] = json.loads(figures.read_text())["cases"]
    assert bits < 8 * case["traffic"] / (2 * 3 * 128 * 64) < bits + 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--layers 128x64", "must be H/I/E/k"),
        ("--layers 128/64/2/3", "k at most E"),
        ("--weights fp4 --peers triton", "--peers must be among vllm"),
    ],
)
def test_bench_experts_refuses(capsys, options, message):
    assert main(f"bench experts {options}".split()) != 0
    assert message in capsys.readouterr().err


def test_random_cases_end_with_the_mean_and_the_worst(cpu_commands, capsys):
    assert main(["bench", "gemm", "--random", "5", "--shapes", "64x128", "32x128:gated", "-m", "1", "200"]) == 0
    assert "Against cublas, the geometric mean of 5 cases is 1.000. The worst:\n  1.000" in capsys.readouterr().out


@pytest.mark.parametrize(
    "options, message",
    [
        ("--group-size 64", "--group-size is for 4-bit weights, not bf16"),
        ("--weights int4 --group-size 96", "must be 32, 64, a multiple of 128 or row"),
        ("--weights fp4 --group-size 128", "must be 16 (NVFP4) or 32 (MXFP4)"),
        ("--weights int4 --shapes 64x576", "64x576 int4: K must be a multiple of 32 and of the group size, 128"),
        ("--weights int4 --escapes 1e-3", "--escapes is for packed weights"),
        ("--weights packed --fp16", "--fp16 is for 16-bit and 4-bit weights"),
        ("--peers machete", "--peers must be among cublas"),
        ("qwen3-8b qwen3-8b-fp8", "each MODEL must be stored in the same format"),
    ],
)
def test_options_that_do_not_suit_the_format_are_refused(capsys, options, message):
    assert main(["bench", "gemm", *options.split()]) == 1
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    "option, body, heads",
    [
        ("", "int4-zeros", ["bf16"]),
        ("--weights bf16", "bf16", ["bf16"]),
        ("--weights packed", "packed", ["bf16", "packed"]),
    ],
)
def test_tune_takes_the_format_from_the_checkpoint_unless_told(cpu_commands, tmp_path, option, body, heads):
    sizes = {"hidden_size": 64, "num_attention_heads": 1, "intermediate_size": 64, "vocab_size": 320}
    awq = {"quant_method": "awq", "bits": 4, "group_size": 64}
    (tmp_path / "config.json").write_text(json.dumps(sizes | {"quantization_config": awq}))
    table = tmp_path / "table.json"
    assert main(f"tune {tmp_path} -m 8 --candidates 1 {option} -o {table}".split()) == 0
    keys = tuning.load_table(table).entries
    assert {weights for n, _, _, weights in keys if n != 320} == {body}
    assert [weights for n, _, _, weights in keys if n == 320] == heads


def test_batch_invariant_runs_are_timed_and_titled_so(cpu_commands, monkeypatch, capsys):
    modes = set()

    def linear(x, weight, constant_weight):
        modes.add(invariance.is_batch_invariant())
        return reference.linear(x, weight)

    monkeypatch.setattr(invariance, "_on", False)
    monkeypatch.setattr(gemm, "linear", linear)
    assert main(["bench", "gemm", "--shapes", "64x128", "-m", "1", "--batch-invariant"]) == 0
    assert modes == {True}
    assert "GEMM, batch invariant" in capsys.readouterr().out


def test_a_wrong_output_of_ours_fails_the_run_after_the_table(cpu_commands, monkeypatch, capsys):
    monkeypatch.setattr(gemm, "linear", lambda x, weight, constant_weight: -reference.linear(x, weight))
    assert main(["bench", "gemm", "--shapes", "64x128", "-m", "1"]) == 1
    printed = capsys.readouterr()
    assert "fastbackend on 64x128 M=1: wrong output" in printed.out
    assert "1 of 1 cases" in printed.err


def test_dense_attention_runs_the_cases_that_it_can_express(cpu_commands, tmp_path):
    figures = tmp_path / "attention.json"
    cases = "2x1/40 2x20/20 2x4/40 1x1/40+1x1/20"
    command = f"bench attention --cases {cases} --heads 4 --kv-heads 2 --head-size 64 --peers cudnn --json {figures}"
    assert main(command.split()) == 0
    measured = [case["measurements"] for case in json.loads(figures.read_text())["cases"]]
    assert [case[OURS]["plan_us"] for case in measured] == [1] * 4
    errors = [case["cudnn"]["error"] for case in measured]
    assert errors[:2] == [None, None] and "top-left" in errors[2] and "one length" in errors[3]


@pytest.mark.parametrize(
    "flag, weights",
    [("--fp8", "fp8"), *((f"--weights={name}", name) for name in ("fp8-block", "packed", "int4", "int4-zeros", "fp4"))],
)
def test_tune_keys_its_table_by_format(cpu_commands, tmp_path, flag, weights):
    table = tmp_path / "table.json"
    assert main(f"tune --shapes 64x256 -m 8 --candidates 1 {flag} -o {table}".split()) == 0
    assert list(tuning.load_table(table).entries) == [(64, 256, False, weights)]


@pytest.mark.parametrize(
    "command",
    [
        "tune -o {table} --json {table}",
        "tune -o {table} --json {link}",
        "tune --json {link}",
        "bench gemm --json {table}",
    ],
)
def test_measurements_never_replace_the_table(cpu_commands, tmp_path, monkeypatch, capsys, command):
    table, link = tmp_path / "table.json", tmp_path / "link.json"
    monkeypatch.setenv("FASTBACKEND_TUNING", str(tmp_path / "other.json" if "-o" in command else table))
    tuning.merge_table(table, "Test GPU", {})
    link.hardlink_to(table)
    before = table.read_text()
    assert main(f"{command} --shapes 64x128 -m 8".format(table=table, link=link).split()) == 1
    assert "--json must not be the same file as the table" in capsys.readouterr().err
    assert table.read_text() == before


@pytest.mark.parametrize(
    "arguments",
    [
        *(f"attention --cases {case}".format(2**70) for case in ("{}x1/1", "1x1/{}", "{}x1x1/8,8", "1x1x1/8,{}")),
        f"gemm -m {2**70}",
    ],
)
def test_huge_sizes_are_refused_by_name(capsys, arguments):
    with pytest.raises(SystemExit):
        main(["bench", *arguments.split()])
    assert "at most 2^" in capsys.readouterr().err


def test_the_winner_is_the_fastest_config_that_is_right(kernels):
    winner, trials = tuner.tune_case(CASE, [FIRST, SECOND, THIRD, FOURTH], cpu_pool(0.02))
    assert (winner.config, winner.us) == (SECOND, pytest.approx(100))
    assert [(trial.error or "")[:8] for trial in trials] == ["", "", "wrong ou", "too much"]


def test_a_config_is_trusted_only_close_to_where_it_was_measured():
    ranges = tuner.ranges({8: FIRST, 64: SECOND, 100: FIRST, 128: FIRST, 2048: THIRD})
    assert [span[:2] for span in ranges] == [(1, 8), (49, 64), (97, 100), (101, 128), (1921, 2048)]
    assert tuner.ranges({384: FIRST._replace(tokens=192)})[0][:2] == (369, 384)


def test_the_lm_head_is_not_tuned_at_prefill_sizes():
    sizes = tuner.tuning_sizes([("o", Shape(8, 8)), ("lm_head", Shape(64, 8))], [16, 4096])
    assert sizes == {Shape(8, 8): [16, 4096], Shape(64, 8): [16]}


@pytest.mark.parametrize("candidates, status", [(2, 0), (4, 1)])
def test_tune_writes_the_table_that_lookup_reads(cpu_commands, kernels, tmp_path, monkeypatch, candidates, status):
    monkeypatch.setenv("FASTBACKEND_TUNING", str(tmp_path / "table.json"))
    dump = tmp_path / "all.json"
    assert main(f"tune --shapes 64x128 -m 8 32 --candidates {candidates} --json {dump}".split()) == status
    assert [tuning.lookup("Test GPU", m, 64, 128, False) for m in (1, 16, 17)] == [SECOND, None, SECOND]
    rows = json.loads(dump.read_text())["measurements"]
    assert len(rows) == 2 * candidates
    assert rows[1] == {
        "m": 8, "n": 64, "k": 128, "gated": False, "weights": "bf16", "fp8": False, "rank": 1, "error": None,
        "config": SECOND._asdict(), "us": pytest.approx(100),
        "final_us": pytest.approx(100) if candidates == 2 else None,
    }  # fmt: skip


@pytest.mark.parametrize(
    "model, tp, shapes",
    [
        ("llama-3.1-8b", 1, "6144x4096 4096x4096 28672x4096 4096x14336 128256x4096 28672x4096:gated"),
        ("llama-3.1-70b", 4, "2560x8192 8192x2048 14336x8192 8192x7168 32064x8192 14336x8192:gated"),
        ("llama-3.1-70b", 16, "768x8192 8192x512 3584x8192 8192x1792 8016x8192 3584x8192:gated"),
    ],
)
def test_layers_are_fused_and_sharded(model, tp, shapes):
    assert list(map(str, layer_shapes(model, tp).values())) == shapes.split()


def test_headers_give_the_same_shapes_as_the_config(tmp_path):
    parts = [{"q_proj": (1024, 8), "k_proj": (512, 8)}, {"gate_proj": (24, 8), "embed_tokens": (100, 8)}]
    for number, part in enumerate(parts):
        weights = {f"model.{name}.weight": torch.empty(shape) for name, shape in part.items()}
        save_file(weights, tmp_path / f"{number}.safetensors")
    config = {"hidden_size": 8, "num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 128}
    (tmp_path / "sizes.json").write_text(json.dumps(config | {"intermediate_size": 24, "vocab_size": 100}))
    shapes = layer_shapes(str(tmp_path), 2)
    assert shapes == layer_shapes(str(tmp_path / "sizes.json"), 2)
    assert (shapes["qkv"], shapes["lm_head"]) == (Shape(1024, 8), Shape(64, 8))
    with pytest.raises(ValueError, match="may replicate the KV heads"):
        layer_shapes(str(tmp_path), 8)
    with pytest.raises(ValueError, match="one shape of gate_proj"):
        layer_shapes(str(tmp_path / "0.safetensors"))


@pytest.mark.gpu
@pytest.mark.hopper
@pytest.mark.parametrize(
    "command",
    [
        "gemm --shapes 4096x4096 -m 16",
        *(f"gemm --shapes 28672x4096 -m 16 --weights {weights} --peers" for weights in ("packed", "int4")),
        "attention --cases 8x1/4096 --peers",
        "experts --layers 2048/768/128/8 -m 32 --skew 0 --peers",
    ],
)
def test_measured_speeds_lie_under_the_measured_roofs(command, tmp_path):
    figures = tmp_path / "figures.json"
    assert main(f"bench {command} --json {figures}".split()) == 0
    document = json.loads(figures.read_text())
    [case] = document["cases"]
    share = Roofs(**document["roofs"]).share(case["flops"], case["traffic"], case["measurements"][OURS]["us"])
    assert 0.1 < share < 1.1
