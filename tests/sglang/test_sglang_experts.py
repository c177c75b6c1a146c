"""Mixtures of experts in a real `Engine`, against Transformers in fp32."""

import json
from importlib.metadata import version

import pytest
import torch
from four_bit_formats import MXFP4
from fp8_formats import FORMATS
from moe_models import FAMILIES, IN_BOTH_ENGINES, WIDE, quantize_gpt_oss, quantize_mixture, save_mixture, wrap_llama_4
from safetensors.torch import load_file, save_file
from sglang_engine import NO_GRAPHS, running, start_up_line, texts

from fastbackend.compare.trace import graph_replays

# Root mean square errors, as shares of the logits' spread.
ERRORS = {"float16": 0.01, "bfloat16": 0.05, "e4m3": 0.15, "e4m3 weights too": 0.25}
FUSED = "add+RMSNorm x5, RoPE+KV write x2"
STOCK_ATTENTION = dict(disable="attention", disable_hybrid_swa_memory=True)
OLD = version("sglang").startswith("0.")


def shared_out(*cases):
    """Each engine takes seconds to start, so the releases divide the cases that they treat alike."""
    return cases[OLD::2]


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "model"


@pytest.fixture
def start(folder, cpu_environment):
    return lambda **options: running(folder, cpu_environment, **NO_GRAPHS | options)


@torch.inference_mode()
def assert_matches(engine, reference, precision="float16", ops=("route", "experts")):
    """Rounding may tip a close choice between two experts, in a few rows. A fault changes nearly all."""
    before, errors = engine.call("describe")["launches"], []
    requests, kernels = engine.call("trace", "score", texts(40, 20, 7, seed=0), [4, 6, 5], True)
    for request in requests:
        logits = reference(torch.tensor([request.tokens])).logits[0]
        for at, row in request.logprobs.items():
            wanted = logits[at - 1].log_softmax(-1)[list(row)]
            errors.append((torch.tensor(list(row.values())) - wanted).square().mean().sqrt() / logits.std())
    errors = torch.stack(errors)
    assert errors.isfinite().all() and errors.quantile(0.8) < ERRORS[precision]
    after = engine.call("describe")["launches"]
    assert {op for op in ("route", "experts") if after.get(op, 0) > before.get(op, 0)} == set(ops)
    return kernels


def edit_config(folder, change):
    (folder / "config.json").write_text(json.dumps(change(json.loads((folder / "config.json").read_text()))))


def quantize_only_experts(folder, format, ignoring="ignore", dtype=torch.float16):
    """`ignoring` is the format's name for the list of layers that stay in 16 bits."""
    reference = quantize_mixture(folder, format, dtype)
    quantized, exact = (load_file(f"{path}/model.safetensors") for path in (folder, reference.name_or_path))
    plain = {name: x for name, x in exact.items() if ".experts." not in name}
    tensors = plain | {name: x for name, x in quantized.items() if ".experts." in name}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    layers = {ignoring: [name.removesuffix(".weight") for name, x in plain.items() if x.dim() == 2]}
    edit_config(folder, lambda config: config | {"quantization_config": config["quantization_config"] | layers})
    return reference


def save_gpt_oss(folder, seed=0, **changes):
    """Without what SGLang's attention for the CPU lacks: sinks and a window."""
    model = save_mixture(folder, "gpt_oss", seed, sliding_window=512, **changes)
    for layer in model.model.layers:
        layer.self_attn.sinks.data.fill_(-50)
    model.save_pretrained(folder)
    edit_config(folder, lambda config: config | {"dtype": "bfloat16", "swiglu_limit": 7.0})
    return model


def test_new_weights_reach_captured_graphs(tmp_path, folder, start):
    reference, other = save_mixture(folder, "qwen3_moe"), save_mixture(tmp_path / "other", "qwen3_moe", seed=1)
    with start(cuda_graph_backend_prefill="breakable", cuda_graph_backend_decode="full") as engine:
        assert start_up_line(engine).endswith(f"experts x2, routing x2, {FUSED}. Left to stock: nothing.")
        names = [kernel.name for kernel in graph_replays(assert_matches(engine, reference))[-1]]
        assert names.count("fastbackend::experts") == 2
        assert names[names.index("fastbackend::experts") - 1] == "fastbackend::route"
        assert engine.call("update_weights", str(tmp_path / "other"))[0]
        assert_matches(engine, other)


def test_expert_parallelism_with_a_gated_shared_expert(folder, start):
    reference = save_mixture(folder, "qwen2_moe")
    with start(tp_size=2, ep_size=2) as engine:
        assert f"experts x2, routing x2, {FUSED}, gate/up+SiLU x2. Left to stock: nothing." in start_up_line(engine)
        assert_matches(engine, reference)


@pytest.mark.parametrize(
    ("family", "options", "logged", "ops"),
    shared_out(
        ("mixtral", dict(tp_size=2), f"experts x2, routing x2, {FUSED}", ["route", "experts"]),
        ("glm4_moe", dict(disable_shared_experts_fusion=True), "gate/up+SiLU x2. Left", ["route", "experts"]),
        ("glm4_moe", dict(enforce_shared_experts_fusion=True), "routing x2 (shared experts are among", ["experts"]),
        ("qwen3_moe", dict(disable="experts"), "experts x2 (FASTBACKEND_DISABLE)", []),
    ),
)
def test_families_and_options_match_transformers(folder, start, family, options, logged, ops):
    reference = save_mixture(folder, family)
    with start(**options) as engine:
        assert logged in start_up_line(engine)
        assert_matches(engine, reference, ops=ops)


def test_llama_4_weighs_the_input(folder, start):
    # SGLang gives these layers RoPE whatever the config says, and on the CPU has this norm only in bf16.
    reference = save_mixture(folder, "llama4_text", no_rope_layers=[1, 1], use_qk_norm=False)
    wrap_llama_4(folder)
    with start(enable_multimodal=False, **STOCK_ATTENTION) as engine:
        assert "experts x2, routing x2, add+RMSNorm x5, gate/up+SiLU x2." in start_up_line(engine)
        assert_matches(engine, reference)


def test_deepseek_v3_scales_the_routed_experts_alone(folder, start, monkeypatch):
    """In compressed-tensors' MXFP4, where the release can load that."""
    latent = dict(q_lora_rank=64, kv_lora_rank=64, qk_nope_head_dim=32, qk_rope_head_dim=32, v_head_dim=32)
    latent |= dict(rope_parameters=dict(rope_type="yarn", factor=1.0, original_max_position_embeddings=512))
    monkeypatch.setitem(FAMILIES, "deepseek_v3", FAMILIES["glm4_moe"] | latent | dict(num_key_value_heads=4))
    reference = save_mixture(folder, "deepseek_v3")
    edit_config(folder, lambda config: config | dict(topk_method="noaux_tc", scoring_func="sigmoid", moe_layer_freq=1))
    if not OLD:
        reference = quantize_only_experts(folder, MXFP4, dtype=torch.bfloat16)
    precision = "float16" if OLD else "bfloat16"
    with start(disable_shared_experts_fusion=True, dtype=precision, **STOCK_ATTENTION) as engine:
        assert f"{'' if OLD else 'FP4'} experts x2, routing x2" in start_up_line(engine)
        assert_matches(engine, reference, precision)


def test_gpt_oss_on_two_ranks_with_new_weights(tmp_path, folder, start):
    # On a CPU, SGLang pads 96 to 128. The earlier release leaves that padding unwritten.
    save_gpt_oss(folder, intermediate_size=128 if OLD else 96)
    other = save_gpt_oss(tmp_path / "other", seed=1, intermediate_size=128 if OLD else 96)
    with start(tp_size=2, dtype="bfloat16", **STOCK_ATTENTION) as engine:
        assert "experts x2, routing x2" in start_up_line(engine)
        assert "FASTBACKEND_DISABLE=experts" in engine.call("saving_error", str(tmp_path / "state"))
        assert OLD or "a direct update would bypass" in engine.call("direct_update_error")
        assert engine.call("update_weights", str(tmp_path / "other"))[0]
        assert_matches(engine, other, "bfloat16")


def test_gpt_oss_in_mxfp4_on_two_unequal_ranks(folder, start):
    quantize_gpt_oss(folder, reference := save_gpt_oss(folder))
    with start(tp_size=2, dtype="bfloat16", **STOCK_ATTENTION) as engine:
        assert "FP4 experts x2, routing x2" in start_up_line(engine)
        if not OLD:  # It exits after any update that fails.
            updated, message = engine.call("update_weights", str(folder))
            assert not updated and "FASTBACKEND_DISABLE=experts" in message
        assert_matches(engine, reference, "bfloat16")


@pytest.mark.parametrize("name", shared_out(*IN_BOTH_ENGINES, "FP8 at load"))
def test_each_format_matches_transformers(folder, start, name):
    reference, kind = save_mixture(folder, "qwen3_moe", **WIDE), name.split()[0]
    options, precision = dict(quantization="fp8"), "e4m3 weights too"
    if name in IN_BOTH_ENGINES:
        reference = quantize_mixture(folder, IN_BOTH_ENGINES[name])
        options, precision = {}, "e4m3" if kind == "FP8" else "float16"
    with start(**options) as engine:
        assert f"{kind} experts x2, routing x2" in start_up_line(engine)
        assert ("RMSNorm+quantize x2" in start_up_line(engine)) == (kind == "FP8")
        assert_matches(engine, reference, precision)


def test_new_scales_of_whole_tensors_take_effect(tmp_path, folder, start):
    for seed, path in enumerate((folder, tmp_path / "other")):
        save_mixture(path, "qwen3_moe", seed, **WIDE)
        # SGLang cannot update such linear layers.
        reference = quantize_only_experts(path, FORMATS["fp8 tensors"], "ignored_layers")
    with start() as engine:
        assert "linear x6, LM head x1, FP8 experts x2" in start_up_line(engine)
        assert engine.call("update_weights", str(tmp_path / "other"))[0]
        assert_matches(engine, reference, "e4m3")


@pytest.mark.parametrize("load_format", shared_out("dummy", "auto"))
def test_packed_experts_take_new_weights(tmp_path, folder, start, load_format):
    save_mixture(folder, "qwen3_moe", **WIDE)
    other = save_mixture(tmp_path / "other", "qwen3_moe", seed=1, **WIDE)
    with start(pack=True, dtype="bfloat16", load_format=load_format) as engine:
        assert "packed experts x2" in start_up_line(engine)
        assert engine.call("update_weights", str(tmp_path / "other"))[0]
        assert_matches(engine, other, "bfloat16")
        assert "w13_weight is packed, and is unpacked" not in engine.log.read_text()
