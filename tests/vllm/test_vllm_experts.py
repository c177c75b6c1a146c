"""Mixtures of experts in vLLM, against Transformers in fp32."""

from collections import Counter
from contextlib import ExitStack
from importlib import import_module

import pytest
import torch
from four_bit_formats import MXFP4, w4a16
from fp8_formats import FORMATS, SIZES
from moe_models import IN_BOTH_ENGINES, WIDE, assert_most_rows_close, quantize_gpt_oss, quantize_mixture, save_mixture
from test_vllm_compile import inductor_cache, start_compiled  # noqa: F401
from test_vllm_four_bit import reload_weights
from test_vllm_fp8 import stock_kernels_of_a_hopper  # noqa: F401
from vllm import ModelRegistry, envs
from vllm.compilation.counter import compilation_counter
from vllm.platforms import current_platform
from vllm_engine import STEPS, TEXTS, logits_of, start

from fastbackend.doctor.vllm_stand_ins import experts_anywhere, marlin_anywhere

# Root mean square errors, as shares of the logits' spread.
ERRORS = {"float16": 0.005, "bfloat16": 0.05, "e4m3": 0.15}
QUANTIZED = IN_BOTH_ENGINES | {
    "FP8 tensors": FORMATS["fp8 tensors"],
    "INT4 W4A16 with zero points": w4a16(64, symmetric=False),
    "FP4 MXFP4": MXFP4,
}


@pytest.fixture(autouse=True)
def calls(vllm_process, monkeypatch):
    """Counts the calls that reach our two ops."""
    counts = Counter()

    def counting(stock):
        return lambda name, *arguments: counts.update([name]) or stock(name, *arguments)

    for module in (import_module(f"fastbackend.ops.{name}") for name in ("route", "experts")):
        monkeypatch.setattr(module, "launch", counting(module.launch))
    with ExitStack() as stack:
        if not current_platform.is_cuda():
            stack.enter_context(marlin_anywhere())
            stack.enter_context(experts_anywhere())
        yield counts


@pytest.fixture
def stock_loads(monkeypatch):
    """Without a GPU, stock code cannot prepare experts for its kernels."""
    if not current_platform.is_cuda():
        monkeypatch.setattr("vllm.model_executor.model_loader.base_loader.process_weights_after_loading", lambda *_: 0)


def expected_logits(reference):
    with torch.inference_mode():
        logits = reference(TEXTS).logits
    return torch.cat([logits[request, begin:end] for spans, _ in STEPS for request, (begin, end) in enumerate(spans)])


def assert_matches(worker, reference, calls, precision="float16"):
    calls.clear()
    assert_most_rows_close(logits_of(worker), expected_logits(reference), ERRORS[precision])
    assert calls["experts"] == calls["route"] == 2 * (len(STEPS) + 1)


@pytest.mark.parametrize(
    ("family", "also"),
    [
        ("qwen3_moe", "add+RMSNorm x5, RoPE+KV write x2. Left to stock: nothing."),
        ("qwen2_moe", "add+RMSNorm x5"),
        ("mixtral", "add+RMSNorm x5, RoPE+KV write x2. Left to stock: nothing."),
        ("llama4_text", "gate/up+SiLU x2"),
        ("gpt_oss", "add+RMSNorm x5, RoPE+KV write x2. Left to stock: nothing."),
        ("glm4_moe", "add+RMSNorm x5, RoPE+KV write x2, gate/up+SiLU x2."),
    ],
)
def test_each_family_matches_transformers(tmp_path, log_lines, calls, family, also):
    reference = save_mixture(tmp_path, family)
    # In fp16, vLLM 0.26 itself applies GLM's scaling factor as if the model were DeepSeek's.
    dtype = "bfloat16" if family == "glm4_moe" else "float16"
    worker = start(tmp_path, dtype=dtype)
    assert ", experts x2, routing x2" in log_lines[0] and also in log_lines[0]
    assert_matches(worker, reference, calls, dtype)


def test_qwen3_5_has_a_gated_shared_expert(tmp_path, monkeypatch, log_lines, calls):
    """By its class, since 0.26 has a name only for the one with a vision tower."""
    from vllm.model_executor.models.qwen3_5 import Qwen3_5MoeForCausalLM

    monkeypatch.setattr(ModelRegistry, "models", dict(ModelRegistry.models))
    ModelRegistry.register_model("Qwen3_5Mixture", Qwen3_5MoeForCausalLM)
    reference = save_mixture(tmp_path, "qwen3_5_moe_text")
    worker = start(tmp_path, hf_overrides=dict(architectures=["Qwen3_5Mixture"]))
    assert ", experts x2, routing x2" in log_lines[0]
    assert_matches(worker, reference, calls)


def test_fp8_blocks_with_a_shared_expert_as_in_deepseek_v3(tmp_path, log_lines, calls):
    sizes = SIZES | dict(moe_intermediate_size=128, n_routed_experts=4, num_experts_per_tok=4, n_group=2)
    save_mixture(tmp_path / "model", "glm4_moe", **sizes)
    reference = quantize_mixture(tmp_path / "model", FORMATS["fp8 blocks"])
    worker = start(tmp_path / "model", dtype="bfloat16")
    assert "FP8 experts x2, routing x2" in log_lines[0] and "gate/up+SiLU x2" in log_lines[0]
    assert_matches(worker, reference, calls, "e4m3")


def test_an_unknown_router_hands_its_choice_to_our_experts(tmp_path, monkeypatch, log_lines, calls):
    def choose(hidden_states, gating_output, topk, renormalize):
        scores, ids = gating_output.topk(topk)
        return scores.sigmoid(), ids

    monkeypatch.setattr("vllm.model_executor.models.llama4.Llama4MoE.custom_routing_function", staticmethod(choose))
    reference = save_mixture(tmp_path, "llama4_text")
    assert_most_rows_close(logits_of(start(tmp_path)), expected_logits(reference), ERRORS["float16"])
    assert ", experts x2" in log_lines[0] and "routing x2 (the model has a function of its own)" in log_lines[0]
    assert calls["experts"] and not calls["route"]


@pytest.mark.parametrize("name", QUANTIZED)
def test_each_format_matches_transformers(tmp_path, log_lines, calls, name):
    save_mixture(tmp_path / "model", "qwen3_moe", **WIDE)
    reference = quantize_mixture(tmp_path / "model", QUANTIZED[name])
    worker, kind = start(tmp_path / "model"), name.split()[0]
    assert f"{kind} experts x2, routing x2" in log_lines[0]
    assert_matches(worker, reference, calls, "e4m3" if kind == "FP8" else "float16")


@pytest.mark.parametrize("scaling", ["tensor", "channel", "block"])
def test_weights_that_are_rounded_as_they_load(tmp_path, log_lines, scaling):
    reference = save_mixture(tmp_path, "qwen3_moe", **WIDE | dict(moe_intermediate_size=96))
    with torch.compiler.set_stance("force_eager"):
        worker = start(tmp_path, quantization=f"fp8_per_{scaling}")
    assert "FP8 experts x2" in log_lines[0]
    assert_most_rows_close(logits_of(worker), expected_logits(reference), 2 * ERRORS["e4m3"])


def save(folder, name, seed=0):
    """The reference of one model in each form that `prepare` treats in its own way."""
    if name in QUANTIZED:
        save_mixture(folder, "qwen3_moe", seed, **WIDE | dict(num_key_value_heads=2))
        return quantize_mixture(folder, QUANTIZED[name])
    if name == "packed":
        return save_mixture(folder, "qwen3_moe", seed, **WIDE | dict(moe_intermediate_size=256))
    reference = save_mixture(folder, "gpt_oss", seed)
    if name == "gpt-oss MXFP4":
        quantize_gpt_oss(folder, reference)
    return reference


@pytest.mark.parametrize(
    ("name", "mode", "precision", "kind"),
    [
        ("gpt-oss MXFP4", "direct", "bfloat16", "FP4 experts"),
        ("gpt-oss MXFP4", "layerwise", "bfloat16", "FP4 experts"),
        ("gpt-oss", "direct", "float16", "experts"),
        ("FP8 tensors", "direct", "e4m3", "FP8 experts"),
        ("INT4 GPTQ", "layerwise", "float16", "INT4 experts"),
        ("packed", "auto", "bfloat16", "packed experts"),
    ],
)
def test_a_reload_keeps_the_addresses(tmp_path, monkeypatch, log_lines, calls, name, mode, precision, kind):
    if name == "gpt-oss" and not hasattr(envs, "VLLM_RELOAD_MODE"):
        pytest.skip("this release's loader for gpt-oss in 16 bits cannot reload")
    monkeypatch.setenv("VLLM_RELOAD_MODE", mode)  # Earlier releases always go layer by layer.
    monkeypatch.setenv("FASTBACKEND_PACK", str(int(name == "packed")))
    save(tmp_path / "first", name)
    reference = save(tmp_path / "second", name, seed=1)
    worker = start(tmp_path / "first", dtype=precision.replace("e4m3", "float16"))
    assert f", {kind} x2" in log_lines[0]

    def addresses():
        layers = [layer for layer in worker.model.modules() if hasattr(layer, "experts_verdict")]
        stacks = [stack for layer in layers for stack in layer.experts_verdict.experts.stacks(layer)]
        return [part.data.data_ptr() for stack in stacks for part in stack.operands() if part is not None]

    before = addresses()
    reload_weights(worker, tmp_path / "second")
    assert addresses() == before
    if name == "packed":
        assert "save_sharded_state" not in vars(worker)
    else:
        with pytest.raises(ValueError, match=r"start with FASTBACKEND_DISABLE=experts"):
            worker.save_sharded_state(str(tmp_path))
    assert_matches(worker, reference, calls, precision)


def test_gpt_oss_compiles_and_its_cache_reloads(tmp_path, calls):
    """The graph holds the hidden size, which stock's kernel would have had padded."""
    reference = save(tmp_path / "model", "gpt-oss MXFP4")
    for counter in "num_aot_artifacts_saved", "num_aot_artifacts_loaded":
        with compilation_counter.expect(**{counter: 1}):
            assert_matches(start_compiled(tmp_path / "model", "bfloat16"), reference, calls, "bfloat16")


def test_gpt_oss_is_neither_padded_nor_held_twice(tmp_path):
    save(tmp_path, "gpt-oss MXFP4")
    layer = start(tmp_path, dtype="bfloat16").model.model.layers[0].mlp.experts.routed_experts
    assert layer.w13_weight.shape == (8, 2 * 96, 128 // 2)
    assert layer.w13_weight.data_ptr() == layer.ready_w13_data.data_ptr()


@pytest.mark.parametrize(
    ("changes", "options", "variables", "reason"),
    [
        ({}, {}, {"FASTBACKEND_DISABLE": "experts"}, "FASTBACKEND_DISABLE"),
        ({}, dict(moe_backend="triton"), {}, "--moe-backend triton was asked for"),
        ({}, dict(enable_lora=True), {}, "LoRA"),
        (dict(moe_intermediate_size=36), {}, {}, "the experts' sizes on this rank are not multiples of 8"),
    ],
    ids=["disabled", "--moe-backend", "LoRA", "odd size"],
)
def test_others_are_left_to_stock(tmp_path, monkeypatch, log_lines, stock_loads, changes, options, variables, reason):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    save_mixture(tmp_path, "qwen3_moe", **changes)
    runner = start(tmp_path, **options).model.model.layers[0].mlp.experts
    assert f"experts x2 ({reason}" in log_lines[0] and "routing" not in log_lines[0]
    assert type(runner.routed_experts.quant_method).__module__.startswith("vllm.")
    assert "_compute_routing" not in vars(runner.router)


def test_a_model_with_a_package_of_its_own_keeps_stocks_method(tmp_path, log_lines, stock_loads):
    """Ergo, for one, hooks stock's kernel and refuses to start on any other."""
    save_mixture(tmp_path, "qwen3_moe")
    worker = eval("start(folder)", {"__name__": "vllm.models.ergo.nvidia.moe", "start": start, "folder": tmp_path})
    layer = worker.model.model.layers[0].mlp.experts.routed_experts
    assert "experts x2 (vllm.models.ergo may run them with code of its own)" in log_lines[0]
    assert type(layer.quant_method).__module__.startswith("vllm.")
