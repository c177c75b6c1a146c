"""Chunked local attention, images whose tokens see each other, and an FP8 cache at head size 256."""

from functools import partial

import pytest
import torch
from random_model import SIZES, TOKENS, save_as
from safetensors.torch import load_file, save_file
from vllm.platforms import current_platform
from vllm.platforms.interface import DeviceCapability
from vllm.v1.attention.backend import AttentionCGSupport
from vllm.v1.worker.gpu import attn_utils
from vllm_engine import TEXTS, assert_close, assert_matches_transformers, start

from fastbackend.engines.vllm.backend import Backend
from fastbackend.ops import invariance

CHUNK = 16
# The last layer has neither RoPE nor chunks.
LLAMA4 = dict(num_hidden_layers=3, no_rope_layers=[1, 1, 0], attention_chunk_size=CHUNK, floor_scale=8)
LLAMA4 |= dict(intermediate_size_mlp=192, moe_layers=[], interleave_moe_layer_step=4, num_local_experts=2)
# As Transformers does. vLLM would scale the queries only in a long context.
SCALED_QUERIES = dict(override_generation_config={"attn_temperature_tuning": True})
WINDOW = 9
TEXT = SIZES | TOKENS | dict(sliding_window=WINDOW, layer_types=["sliding_attention", "full_attention"])
SIGLIP = dict(hidden_size=48, intermediate_size=64, num_hidden_layers=2, num_attention_heads=2, patch_size=4)
SIGLIP |= dict(image_size=16, vision_use_head=False)
GEMMA4_TOWER = dict(hidden_size=32, intermediate_size=32, num_hidden_layers=1, head_dim=16)
GEMMA4_TOWER |= dict(num_attention_heads=2, num_key_value_heads=2, position_embedding_size=16)
# By request, each inside one of STEPS. The last is in a step that a full graph would run.
IMAGES = [[(2, 11), (12, 20), (40, 47)], [], [(0, 6), (19, 21)]]
LONG_IMAGES = [[(2, 30), (40, 47)], [], [(1, 17)]]


@pytest.fixture
def hybrid_cache(monkeypatch):
    monkeypatch.setattr(current_platform, "support_hybrid_kv_cache", lambda: True)
    monkeypatch.setenv("VLLM_ALLOW_CHUNKED_LOCAL_ATTN_WITH_HYBRID_KV_CACHE", "1")


def gemma3(folder, **changes):
    settings = dict(text_config=TEXT | changes, vision_config=SIGLIP, mm_tokens_per_image=4)
    reference = save_as(folder, "AutoModelForImageTextToText", "gemma3", **settings)
    weights = load_file(folder / "model.safetensors")  # vLLM knows only the names in the published checkpoints.
    published = {name.replace("tower.", "tower.vision_model."): weight for name, weight in weights.items()}
    save_file(published, folder / "renamed")
    (folder / "renamed").replace(folder / "model.safetensors")
    return reference


def gemma4(folder):
    text = TEXT | dict(global_head_dim=32, hidden_size_per_layer_input=0, use_bidirectional_attention="vision")
    return save_as(folder, "AutoModelForImageTextToText", "gemma4", text_config=text, vision_config=GEMMA4_TOWER)


def send_images(monkeypatch, images):
    """As the model runner does: for all of a request's life, and with each range's end in it."""
    stock = attn_utils.build_attn_metadata

    def build(*groups, num_reqs, seq_lens, **batch):
        ranges = {request: [(begin, end - 1) for begin, end in row] for request, row in enumerate(images[:num_reqs])}
        batch |= dict(seq_lens_cpu_upper_bound=seq_lens.cpu(), mm_req_doc_ranges=ranges)
        return stock(*groups, num_reqs=num_reqs, seq_lens=seq_lens, **batch)

    monkeypatch.setattr(attn_utils, "build_attn_metadata", build)


def seeing(reference, images, argument):
    kinds = torch.zeros_like(TEXTS)
    for request, row in enumerate(images):
        for begin, end in row:
            kinds[request, begin:end] = 1
    return partial(reference, **{argument: kinds})


def masked(worker, spans):
    metadata, _, _ = worker.prepare(spans)
    return [metadata[name].plans[layer.impl.shape].masked for name, layer in worker.layers.items()]


@pytest.mark.parametrize("qk_norm", [True, False], ids=["scout", "maverick"])
def test_llama4_matches_transformers_and_keeps_full_graphs(checkpoint, log_lines, qk_norm):
    model = checkpoint("llama4_text", **LLAMA4, use_qk_norm=qk_norm)
    worker = start(model, disable_hybrid_kv_cache_manager=True, **SCALED_QUERIES)
    assert "took: attention x3," in log_lines[0]
    assert qk_norm or "RoPE+KV write x2" in log_lines[0].partition("Left")[0]
    assert_matches_transformers(worker, checkpoint.reference)
    assert masked(worker, [(20, 21)]) == [True, True, False]
    [groups] = worker.groups
    builders = [(group.get_metadata_builder(), group.kv_cache_spec) for group in groups]
    supports = {builder.get_cudagraph_support(worker.vllm_config, spec) for builder, spec in builders}
    assert supports == {AttentionCGSupport.UNIFORM_BATCH}


def test_pages_behind_a_chunk_may_be_freed(checkpoint, hybrid_cache):
    worker = start(checkpoint("llama4_text", **LLAMA4), **SCALED_QUERIES)
    worker.allocate_cache()
    worker.step(TEXTS[:2].tolist(), [(0, 50), (0, 32)])
    chunked = [worker.layers[group.layer_names[0]].impl.shape.chunk for [group] in worker.groups]
    assert set(chunked) == {CHUNK, None}
    for table in (table for table, chunk in zip(worker.tables, chunked, strict=True) if chunk):
        table[0, :3] = table[1, :2] = 0  # vLLM's null page, which here holds NaN
    with torch.inference_mode():
        expected = checkpoint.reference(TEXTS).logits
    logits = worker.step(TEXTS[:2].tolist(), [(50, 70), (32, 33)])
    assert_close(logits, torch.cat([expected[0, 50:70], expected[1, 32:33]]), torch.float16)


@pytest.mark.parametrize("one_group", [True, False])
def test_gemma3_images_see_themselves(tmp_path, log_lines, monkeypatch, hybrid_cache, one_group):
    reference = gemma3(tmp_path)
    worker = start(tmp_path, disable_hybrid_kv_cache_manager=one_group)
    assert "took: attention x2," in log_lines[0]
    assert "RoPE+KV write x2, gate/up+GELU x2" in log_lines[0].partition("Left")[0]
    send_images(monkeypatch, IMAGES)
    assert_matches_transformers(worker, seeing(reference, IMAGES, "token_type_ids"))
    with pytest.raises(AssertionError):
        assert_matches_transformers(worker, reference)
    # The plain kernel is the faster one.
    assert masked(worker, [(0, 12)]) == [True, True]
    assert masked(worker, [(20, 40), (0, 9)]) == masked(worker, [(5, 6)]) == [False, False]


def test_a_graph_that_verifies_drafts_always_has_the_masked_kernel(tmp_path, monkeypatch):
    gemma3(tmp_path)
    worker = start(tmp_path)
    worker.allocate_cache()
    monkeypatch.setattr(type(worker.vllm_config), "num_speculative_tokens", 2)
    captured = masked(worker, [(0, 3)] * 2)
    send_images(monkeypatch, IMAGES)
    assert captured == masked(worker, [(9, 12)] * 2) == masked(worker, [(60, 63)] * 2) == [True, True]
    assert masked(worker, [(60, 61)]) == masked(worker, [(60, 64)]) == [False, False]


def test_gemma3_without_its_tower_is_plainly_causal(tmp_path, log_lines):
    reference = gemma3(tmp_path)
    worker = start(tmp_path, language_model_only=True)
    assert "RoPE+KV write x2, gate/up+GELU x2" in log_lines[0].partition("Left")[0]
    assert [layer.attn_backend for layer in worker.layers.values()] == [Backend] * 2
    assert_matches_transformers(worker, reference)


def test_gemma4_keeps_its_window_on_images_and_its_global_layers_causal(tmp_path, log_lines, monkeypatch):
    reference = gemma4(tmp_path)
    worker = start(tmp_path)
    assert "took: attention x2," in log_lines[0]
    send_images(monkeypatch, LONG_IMAGES)
    assert_matches_transformers(worker, seeing(reference, LONG_IMAGES, "mm_token_type_ids"))
    assert masked(worker, [(0, 37)]) == [True, False]


@pytest.mark.parametrize(
    ("variables", "chip", "reason"),
    [
        ({"FASTBACKEND_EXPERIMENTAL_SM100": "1"}, 10, "compute capability 9.0"),
        ({"VLLM_BATCH_INVARIANT": "1"}, 9, "batch invariance with a mask"),
    ],
    ids=["blackwell", "invariant"],
)
def test_masks_that_go_to_stock_code(checkpoint, tmp_path, log_lines, monkeypatch, variables, chip, reason):
    monkeypatch.setattr(current_platform, "get_device_capability", lambda device_id=0: DeviceCapability(chip, 0))
    monkeypatch.setattr(invariance, "_on", False)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    *local, nope = start(checkpoint("llama4_text", **LLAMA4)).layers.values()
    assert nope.attn_backend is Backend
    assert all(layer.attn_backend.__name__.startswith("ChunkedLocalAttention_16_Triton") for layer in local)
    gemma3(tmp_path / "gemma3")
    assert not any(issubclass(layer.attn_backend, Backend) for layer in start(tmp_path / "gemma3").layers.values())
    for line in log_lines:
        assert reason in line.partition("Left to stock: attention x2")[2].partition(";")[0]


@pytest.mark.parametrize("images", [IMAGES, [[]] * 3], ids=["images", "text"])
def test_fp8_cache_at_head_size_256(tmp_path, log_lines, monkeypatch, images):
    reference = gemma3(tmp_path, head_dim=256)
    worker = start(tmp_path, kv_cache_dtype="fp8")
    assert "took: attention x2," in log_lines[0] and "RoPE+KV write x2" in log_lines[0].partition("Left")[0]
    send_images(monkeypatch, images)
    assert_matches_transformers(worker, seeing(reference, images, "token_type_ids"), rounding=0.15)
    assert all(layer.kv_cache.element_size() == 1 for layer in worker.layers.values())
