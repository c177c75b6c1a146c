"""Other models and choices of parts, each in a real `Engine`, against Transformers."""

import pytest
from sglang_engine import CHUNK, NO_GRAPHS, assert_matches_transformers, running, start_up_line, texts

GEMMA2 = dict(model_type="gemma2", hidden_act="gelu_pytorch_tanh", attn_logit_softcapping=2.0)
GEMMA2 |= dict(final_logit_softcapping=None)  # a Triton kernel that its interpreter cannot run
ALTERNATING = dict(sliding_window=9, layer_types=["sliding_attention", "full_attention"], query_pre_attn_scalar=20)
# Its full layers scale their RoPE, and its attention modules own a second table that a GPU never reads.
GEMMA3_ROPE = dict(
    full_attention=dict(rope_type="linear", rope_theta=500.0, factor=4.0),
    sliding_attention=dict(rope_type="default", rope_theta=50.0),
)
GEMMA3 = dict(model_type="gemma3_text", rope_parameters=GEMMA3_ROPE)
EXPERTS = dict(model_type="qwen3_moe", num_experts=4, num_experts_per_tok=4, moe_intermediate_size=32)
WRAPPED = ["qkv_proj", "o_proj", "gate_up_proj", "down_proj"]
ONE_POOL = dict(disable_hybrid_swa_memory=True)
LINEAR, NO_STOCK = "attention x2, linear x8, LM head x1", "Left to stock: nothing."
SILU = f"{LINEAR}, add+RMSNorm x5, RoPE+KV write x2, gate/up+SiLU x2. {NO_STOCK}"
GELU = f"{LINEAR}, add+RMSNorm x9, RoPE+KV write x2, gate/up+GELU x2. {NO_STOCK}"
CASES = {
    "gemma2: window and soft cap": (GEMMA2 | ALTERNATING, ONE_POOL | dict(page_size=16), "", GELU),
    "gemma3: cosines made once for all layers": (GEMMA3 | ALTERNATING, ONE_POOL, "", GELU),
    "qwen2: biases, tied weights and one KV head": (
        dict(model_type="qwen2", tie_word_embeddings=True, num_key_value_heads=1),
        dict(disable_overlap_schedule=True),
        "",
        SILU,
    ),
    "qwen3: norms of q and k": (dict(model_type="qwen3"), {}, "", SILU),
    "phi3: partial RoPE": (dict(model_type="phi3", partial_rotary_factor=0.5), NO_GRAPHS, "", SILU),
    "qwen3_moe: experts": (
        EXPERTS,
        NO_GRAPHS,
        "",
        f"attention x2, linear x6, LM head x1, experts x2, routing x2, add+RMSNorm x5, RoPE+KV write x2. {NO_STOCK}",
    ),
    "llama: LoRA's wrappers": (
        dict(model_type="llama"),
        NO_GRAPHS | dict(enable_lora=True, lora_backend="torch_native", max_lora_rank=8, lora_target_modules=WRAPPED),
        "",
        f"{LINEAR}, add+RMSNorm x5, RoPE+KV write x2. Left to stock: gate/up+SiLU x2 (LoRA).",
    ),
    "qwen3: two ranks": (dict(model_type="qwen3"), NO_GRAPHS | dict(tp_size=2), "", SILU),
    "qwen3: stock attention": (
        dict(model_type="qwen3"),
        NO_GRAPHS,
        "attention",
        "linear x8, LM head x1, add+RMSNorm x5, gate/up+SiLU x2. "
        "Left to stock: attention x2 (FASTBACKEND_DISABLE); RoPE+KV write x2 (attention is stock).",
    ),
}


@pytest.mark.parametrize(("model", "options", "disabled", "logged"), CASES.values(), ids=CASES)
def test_model_matches_transformers(checkpoint, cpu_environment, model, options, disabled, logged):
    folder, reference = checkpoint(**model)
    with running(folder, cpu_environment, disable=disabled, **options) as engine:
        assert start_up_line(engine) == f"fastbackend took: {logged}"
        assert_matches_transformers(engine.call("score", texts(CHUNK + 50, 20, 7, seed=0), [4, 14, 9], True), reference)
        launched = engine.call("describe")["launches"]
    assert "gemm" in launched and "rms_norm" in launched and "write_kv" not in launched
    assert ("paged_attention" in launched) == (not disabled)
