"""Real vLLM models through the plugin, against Transformers."""

import gc
import weakref

import pytest
import torch
import vllm
from random_model import LLAMA3_ROPE
from vllm_engine import assert_matches_transformers, start

ALTERNATING = dict(sliding_window=9, layer_types=["sliding_attention", "full_attention"], query_pre_attn_scalar=20)
ALL_FUSED = "add+RMSNorm x5, RoPE+KV write x2, gate/up+SiLU x2. Left to stock: nothing."
NOT_FUSED = "Left to stock: fusion x1 (no Llama-style decoder layers)."
MODELS = {
    "llama": ("llama", dict(rope_parameters=LLAMA3_ROPE), ALL_FUSED),
    "tied, one KV head": ("llama", dict(tie_word_embeddings=True, num_key_value_heads=1), ALL_FUSED),
    "biases": ("llama", dict(attention_bias=True, mlp_bias=True), "gate/up+SiLU x2 (the MLP has a bias"),
    "head size 24": ("llama", dict(head_dim=24), "RoPE+KV write x2 (RoPE does not pair"),
    "mistral": ("mistral", dict(sliding_window=9), ALL_FUSED),
    "qwen2": ("qwen2", {}, ALL_FUSED if vllm.__version_tuple__ < (0, 35) else NOT_FUSED),
    "qwen3": ("qwen3", {}, "gate/up+SiLU x2. Left to stock: RoPE+KV write x2 (q and k get more than RoPE)."),
    "gemma2": ("gemma2", dict(ALTERNATING, attn_logit_softcapping=2.0), NOT_FUSED),
    "gemma3": ("gemma3_text", ALTERNATING, NOT_FUSED),
}


@pytest.mark.parametrize(("model_type", "changes", "logged"), MODELS.values(), ids=MODELS)
def test_model_matches_transformers(checkpoint, log_lines, model_type, changes, logged):
    worker = start(checkpoint(model_type, **changes))
    [line] = log_lines
    assert line.startswith("fastbackend took: attention x2, linear x8, LM head x1")
    assert logged in line
    assert_matches_transformers(worker, checkpoint.reference)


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


def test_eager_layer_is_eight_kernels_with_nothing_between(checkpoint):
    worker = start(checkpoint())
    worker.allocate_cache()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        worker.step([[1] * 5], [(0, 5)], padding=3)
    no_kernel = {"view", "split_with_sizes", "slice", "new_empty", "detach", "transpose", "chunk", "alias"}
    names = [
        event.name.split("::")[1]
        for event in sorted(profile.events(), key=lambda event: event.time_range.start)
        if "::" in event.name and (event.cpu_parent is None or event.cpu_parent.name.endswith("vllm_rope_attention"))
    ]
    kernels = [name for name in names if name not in no_kernel | {"vllm_rope_attention"}]
    layer = ["gemm", "rope_write_kv", "paged_attention", "gemm", "add_rms_norm", "gemm", "gemm", "add_rms_norm"]
    assert kernels[kernels.index("rms_norm") :][:18] == ["rms_norm", *layer, *layer, "gemm"]
