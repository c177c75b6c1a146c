"""Models whose attention is not plainly causal, each in a real `Engine`, against Transformers."""

import torch
from moe_models import save_mixture
from random_model import SIZES, save_as
from sglang_engine import CHUNK, assert_matches_transformers, running, start_up_line, texts
from sglang_formats import save_llama_4


def test_llama_4_attends_in_chunks(checkpoint, cpu_environment):
    """Chunks end inside pages, inside prefills and while requests decode in a graph. The fourth layer has none."""
    layers = dict(attention_chunk_size=24, num_hidden_layers=4, use_qk_norm=False, attn_temperature_tuning=False)
    dense = dict(moe_layers=[], interleave_moe_layer_step=5, intermediate_size_mlp=192)
    folder, reference = checkpoint("llama4_text", **layers, **dense)
    save_llama_4(reference, folder)
    with running(folder, cpu_environment, disable_hybrid_swa_memory=True) as engine:
        assert "took: attention x4" in start_up_line(engine)
        assert_matches_transformers(engine.call("score", texts(CHUNK + 50, 20, 7, seed=0), [4, 14, 9], True), reference)
        assert "paged_attention" in engine.call("describe")["launches"]


def test_gpt_oss_has_sinks_and_a_window(tmp_path, cpu_environment):
    """With every expert chosen, rounding cannot change the choice."""
    settings = dict(sliding_window=5, swiglu_limit=7.0, num_local_experts=2, num_experts_per_tok=2)
    reference = save_mixture(tmp_path, "gpt_oss", **settings)
    for layer in reference.model.layers:
        layer.self_attn.sinks.data.copy_(torch.arange(1, 5))
    reference.save_pretrained(tmp_path)
    reference.config.dtype = torch.bfloat16  # SGLang builds the model in this, and takes no other.
    reference.config.save_pretrained(tmp_path)
    options = dict(disable_hybrid_swa_memory=True, dtype="bfloat16")
    with running(tmp_path, cpu_environment, **options) as engine:
        assert "took: attention x2" in start_up_line(engine) and "RoPE+KV write x2. Left" in start_up_line(engine)
        requests = engine.call("score", texts(40, 3, seed=0), [4, 9], True)
        assert "paged_attention" in engine.call("describe")["launches"]
    assert_matches_transformers(requests, reference, 0.05)


@torch.inference_mode()
def test_bert_embeds_without_a_cache(tmp_path, cpu_environment):
    reference = save_as(tmp_path, "AutoModel", "bert", **SIZES, position_embedding_type="absolute")
    prompts = texts(CHUNK + 50, 20, 7, 1, seed=0)
    options = dict(is_embedding=True, disable_radix_cache=True, chunked_prefill_size=-1)
    with running(tmp_path, cpu_environment, **options) as engine:
        assert "took: attention x2" in start_up_line(engine)
        found = engine.call("embed", prompts) + engine.call("embed", prompts[1:])
        launched = engine.call("describe")["launches"]
    assert "varlen_attention" in launched and not {"paged_attention", "write_kv"} & set(launched)
    firsts = torch.stack(
        [reference(torch.tensor([prompt])).last_hidden_state[0, 0] for prompt in prompts + prompts[1:]]
    )
    torch.testing.assert_close(torch.tensor(found), torch.nn.functional.normalize(firsts), atol=2e-3, rtol=0)
