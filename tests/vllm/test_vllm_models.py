"""Real vLLM models through the plugin, against Transformers."""

import gc
import weakref

import pytest
import torch
import vllm
from random_model import LLAMA3_ROPE
from vllm.config.kernel import IrOpPriorityConfig
from vllm.model_executor.models.registry import ModelRegistry
from vllm_engine import assert_close, assert_matches_transformers, logits_of, start

from fastbackend.ops import reference

ALTERNATING = dict(sliding_window=9, layer_types=["sliding_attention", "full_attention"], query_pre_attn_scalar=20)
ALL_FUSED = "add+RMSNorm x5, RoPE+KV write x2, gate/up+SiLU x2. Left to stock: nothing."
GEMMA_FUSED = "add+RMSNorm x9, RoPE+KV write x2, gate/up+GELU x2. Left to stock: nothing."
# The factors differ, and the engine's 128 positions are more than the original 16, so the long table is used.
LONG_ROPE = dict(
    rope_type="longrope",
    rope_theta=500.0,
    partial_rotary_factor=0.5,
    original_max_position_embeddings=16,
    short_factor=[1.0] * 8,
    long_factor=[1.0 + i for i in range(8)],
)
LLAMA4_SCALING = dict(llama_4_scaling=dict(original_max_position_embeddings=8192, beta=0.1))
GEMMA4 = dict(
    sliding_window=9,
    layer_types=ALTERNATING["layer_types"],
    global_head_dim=32,
    hidden_size_per_layer_input=16,
    vocab_size_per_layer_input=256,
)
QWEN3_5 = dict(layer_types=["full_attention"] * 2, head_dim=64)
MODELS = {
    "llama": ("llama", dict(rope_parameters=LLAMA3_ROPE), ALL_FUSED),
    "tied, one KV head": ("llama", dict(tie_word_embeddings=True, num_key_value_heads=1), ALL_FUSED),
    "biases": ("llama", dict(attention_bias=True, mlp_bias=True), "gate/up+SiLU x2 (the MLP has a bias"),
    "head size 24": ("llama", dict(head_dim=24), "RoPE+KV write x2 (RoPE does not pair"),
    "mistral": ("mistral", dict(sliding_window=9), ALL_FUSED),
    "q scaled by position": ("mistral", LLAMA4_SCALING, "RoPE+KV write x2 (q, k and v get more than"),
    "phi3": ("phi3", dict(rope_parameters=LONG_ROPE, original_max_position_embeddings=16), ALL_FUSED),
    "phi2": (
        "phi",
        dict(num_key_value_heads=4, intermediate_size=512),
        "RoPE+KV write x2. Left to stock: gate/up x2 (the MLP is not",
    ),
    "qwen2": ("qwen2", {}, ALL_FUSED),
    "qwen3": ("qwen3", {}, ALL_FUSED),
    "gemma2": ("gemma2", dict(ALTERNATING, attn_logit_softcapping=2.0), GEMMA_FUSED),
    "gemma3": ("gemma3_text", ALTERNATING, GEMMA_FUSED),
    "gemma4": ("gemma4_text", GEMMA4, "RoPE+KV write x2, gate/up+GELU x2"),
}


@pytest.mark.parametrize(("model_type", "changes", "logged"), MODELS.values(), ids=MODELS)
def test_model_matches_transformers(checkpoint, log_lines, model_type, changes, logged):
    worker = start(checkpoint(model_type, **changes))
    [line] = log_lines
    assert line.startswith("fastbackend took: attention x2, linear x")
    assert logged in line
    assert_matches_transformers(worker, checkpoint.reference)


def start_qwen3_5(checkpoint, monkeypatch, model_class):
    """By its class, since 0.26 has a name only for the one with a vision tower."""
    monkeypatch.setattr(ModelRegistry, "models", dict(ModelRegistry.models))
    ModelRegistry.register_model(model_class.__module__, model_class)
    return start(checkpoint("qwen3_5_text", **QWEN3_5), hf_overrides=dict(architectures=[model_class.__module__]))


def test_qwen3_5_gates_the_output_of_attention(checkpoint, log_lines, monkeypatch):
    from vllm.model_executor.models.qwen3_5 import Qwen3_5ForCausalLM

    worker = start_qwen3_5(checkpoint, monkeypatch, Qwen3_5ForCausalLM)
    assert ALL_FUSED in log_lines[0]
    assert_matches_transformers(worker, checkpoint.reference)


@pytest.mark.skipif(vllm.__version_tuple__ < (0, 36), reason="this release has one Qwen3.5 for all platforms")
def test_the_qwen3_5_that_vllm_builds_on_a_gpu(checkpoint, log_lines, monkeypatch):
    """Its norms are kernels of its own, which its layers call through another method."""
    from vllm.models.qwen3_5.nvidia import model

    def norm(self, x, residual=None):
        total = x if residual is None else x + residual
        normed = reference.rms_norm(total, self.weight, self.variance_epsilon, 1.0)
        return normed if residual is None else (normed, total)

    monkeypatch.setattr(model.Qwen3_5RMSNorm, "forward", norm)
    worker = start_qwen3_5(checkpoint, monkeypatch, model.Qwen3_5ForCausalLM)
    assert "LM head x1, RoPE+KV write x2, gate/up+SiLU x2. Left to stock: nothing" in log_lines[0]
    assert_matches_transformers(worker, checkpoint.reference)


@pytest.mark.skipif(vllm.__version_tuple__ < (0, 35), reason="vLLM alters Transformers' classes, and the reference")
@pytest.mark.parametrize("name", ["qwen3", "gemma2", "gemma3"])
def test_models_built_from_transformers_modules(checkpoint, log_lines, name):
    model_type, changes, logged = MODELS[name]
    worker = start(checkpoint(model_type, **changes), model_impl="transformers")
    assert logged in log_lines[0]
    assert_matches_transformers(worker, checkpoint.reference)


@pytest.mark.skipif(vllm.__version_tuple__ >= (0, 30), reason="attention is a child of Transformers' module")
def test_transformers_modules_that_are_handed_their_attention_layers(checkpoint, log_lines, monkeypatch):
    folder = checkpoint("gemma")  # which no other test builds
    fused = logits_of(start(folder, model_impl="transformers"))
    assert "add+RMSNorm x5, gate/up+GELU x2. Left to stock: RoPE+KV write x2 (the attention layer is" in log_lines[0]
    monkeypatch.setenv("FASTBACKEND_DISABLE", "fusion")
    assert_close(fused, logits_of(start(folder, model_impl="transformers")), torch.float16)


@pytest.mark.parametrize("part", ["linear", "fusion"])
def test_other_parts_work_with_one_disabled(checkpoint, monkeypatch, part):
    monkeypatch.setenv("FASTBACKEND_DISABLE", part)
    assert_matches_transformers(start(checkpoint()), checkpoint.reference)


def test_bfloat16(checkpoint):
    assert_matches_transformers(start(checkpoint(), dtype="bfloat16"), checkpoint.reference)


def test_layers_of_one_group_keep_their_own_windows(checkpoint):
    worker = start(checkpoint("gemma2", **ALTERNATING), disable_hybrid_kv_cache_manager=True)
    assert_matches_transformers(worker, checkpoint.reference)
    assert len(worker.groups) == 1


def test_plans_share_their_scratch_memory(checkpoint):
    worker = start(checkpoint("gemma2", **ALTERNATING))
    worker.allocate_cache()
    metadata, _, _ = worker.prepare([(0, 4)])
    first, second = (metadata[name].plans[layer.impl.shape] for name, layer in worker.layers.items())
    assert first.work is not second.work
    assert first.scratch is second.scratch


def test_a_replaced_cache_is_used_and_the_old_one_freed(checkpoint):
    """vLLM measures its CUDA graphs on a temporary cache."""
    worker = start(checkpoint())
    assert_matches_transformers(worker, checkpoint.reference)
    old = [weakref.ref(layer.kv_cache.untyped_storage()) for layer in worker.layers.values()]
    assert_matches_transformers(worker, checkpoint.reference)
    gc.collect()
    assert [storage() for storage in old] == [None, None]


@pytest.mark.parametrize(
    ("name", "provider", "norm"),
    [
        ("llama", "native", "add_rms_norm"),
        ("qwen3", "native", "add_rms_norm"),
        ("qwen3", "vllm_c", "add_rms_norm_in_place"),
        ("gemma3", "vllm_c", "add_rms_norm"),
    ],
)
def test_eager_layer_is_eight_kernels_with_nothing_between(checkpoint, name, provider, norm):
    """The norm overwrites its inputs only where vLLM's own would."""
    worker = start(
        checkpoint(MODELS[name][0], **MODELS[name][1]), ir_op_priority=IrOpPriorityConfig(fused_add_rms_norm=[provider])
    )
    worker.allocate_cache()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        worker.step([[1] * 5], [(0, 5)], padding=3)
    no_kernel = {"view", "split_with_sizes", "slice", "new_empty", "detach", "transpose", "chunk", "alias"}
    no_kernel |= {"select", "unsqueeze"}
    names = [
        event.name.split("::")[1]
        for event in sorted(profile.events(), key=lambda event: event.time_range.start)
        if "::" in event.name and (event.cpu_parent is None or event.cpu_parent.name.endswith("vllm_rope_attention"))
    ]
    kernels = [name for name in names if name not in no_kernel | {"vllm_rope_attention"}]
    layer = ["gemm", "rope_write_kv", "paged_attention", "gemm", norm, "gemm", "gemm", norm]
    assert kernels[kernels.index("rms_norm") :][:18] == ["rms_norm", *layer, *layer, "gemm"]
