"""Other models and choices of parts, each in a real `Engine`, against Transformers."""

import pytest
from sglang_engine import CHUNK, NO_GRAPHS, assert_matches_transformers, running, start_up_line, texts

GEMMA2 = dict(model_type="gemma2", hidden_act="gelu_pytorch_tanh", attn_logit_softcapping=2.0)
GEMMA2 |= dict(final_logit_softcapping=None)  # a Triton kernel that its interpreter cannot run
ALTERNATING = dict(sliding_window=9, layer_types=["sliding_attention", "full_attention"], query_pre_attn_scalar=20)
CASES = {
    "window, soft cap and no fusion": (
        GEMMA2 | ALTERNATING,
        dict(page_size=16, disable_hybrid_swa_memory=True),
        "",
        "attention x2, linear x8, LM head x1. Left to stock: fusion x1 (no Llama-style decoder layers).",
    ),
    "biases, tied weights and one KV head": (
        dict(model_type="qwen2", tie_word_embeddings=True, num_key_value_heads=1),
        dict(disable_overlap_schedule=True),
        "",
        "attention x2, linear x8, LM head x1, add+RMSNorm x5, RoPE+KV write x2, gate/up+SiLU x2. "
        "Left to stock: nothing.",
    ),
    "stock attention": (
        dict(model_type="qwen3"),
        NO_GRAPHS,
        "attention",
        "linear x8, LM head x1, add+RMSNorm x5, gate/up+SiLU x2. "
        "Left to stock: attention x2 (FASTBACKEND_DISABLE); RoPE+KV write x2 (q and k get more than RoPE).",
    ),
}


@pytest.mark.parametrize(("model", "options", "disabled", "logged"), CASES.values(), ids=CASES)
def test_model_matches_transformers(checkpoint, cpu_environment, model, options, disabled, logged):
    folder, reference = checkpoint(**model)
    with running(folder, cpu_environment, disable=disabled, **options) as engine:
        assert start_up_line(engine) == f"fastbackend took: {logged}"
        assert_matches_transformers(engine.call("score", texts(CHUNK + 50, 20, 7, seed=0), [4, 14, 9], True), reference)
        launched = engine.call("describe")["launches"]
    assert "gemm" in launched
    assert ("paged_attention" in launched) == (not disabled)
