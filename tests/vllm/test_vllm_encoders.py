"""Embedding models and vision towers, which keep no cache."""

import gc
from itertools import accumulate

import pytest
import torch
import torch.nn.functional as F
import vllm
from random_model import SIZES, TOKENS, save_as
from test_vllm_masks import gemma3
from vllm.config import set_current_vllm_config
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.attention import MMEncoderAttention
from vllm.utils.torch_utils import set_default_torch_dtype
from vllm.v1.attention.backend import CommonAttentionMetadata
from vllm_engine import DEVICE, TEXTS, assert_close, engine_config, start

from fastbackend.engines.report import Report
from fastbackend.engines.vllm import towers
from fastbackend.engines.vllm.encoder import EncoderBackend

LENGTHS = 70, 1, 23
PLAIN = dict(num_key_value_heads=4)
ENCODERS = {
    "bert": ("bert", PLAIN),
    "modernbert": ("modernbert", PLAIN | dict(local_attention=8, cls_token_id=0, sep_token_id=0)),
    "embeddinggemma": (
        "gemma3_text",
        dict(use_bidirectional_attention=True, sliding_window=9, layer_types=["sliding_attention", "full_attention"]),
    ),
}


def our_calls(run):
    """What `run` returns, and the names of the ops of ours that it called."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile, torch.enable_grad():
        result = run()
    return result, [event.name.removeprefix("fastbackend::") for event in profile.events()]


@torch.inference_mode()
def encode(worker, padding):
    """The final states of a batch, padded as for a piecewise graph."""
    starts = torch.tensor([0, *accumulate(LENGTHS)], dtype=torch.int32)
    batch = CommonAttentionMetadata(
        query_start_loc=F.pad(starts, (0, 2), value=sum(LENGTHS)).to(DEVICE),  # Some runners pass their whole buffer.
        query_start_loc_cpu=starts,
        seq_lens=starts.diff().to(DEVICE),
        num_reqs=len(LENGTHS),
        num_actual_tokens=sum(LENGTHS),
        max_query_len=max(LENGTHS),
        max_seq_len=max(LENGTHS),
        block_table_tensor=None,
        slot_mapping=None,
    )
    builder = EncoderBackend.get_builder_cls()(None, list(worker.layers), worker.vllm_config, DEVICE)
    metadata = dict.fromkeys(worker.layers, builder.build(0, batch))
    ids = torch.cat([text[:length] for text, length in zip(TEXTS, LENGTHS, strict=True)])
    positions = torch.cat([torch.arange(length) for length in LENGTHS])
    ids, positions = (F.pad(row, (0, padding)).to(DEVICE) for row in (ids, positions))
    with set_forward_context(metadata, worker.vllm_config, num_tokens=len(ids)):
        states = worker.model(input_ids=ids, positions=positions, intermediate_tensors=None)
    return states[: sum(LENGTHS)].float().cpu()


@pytest.mark.parametrize(("model_type", "changes"), ENCODERS.values(), ids=ENCODERS)
def test_encoder_matches_transformers(tmp_path, log_lines, model_type, changes):
    reference = save_as(tmp_path, "AutoModel", model_type, **SIZES | TOKENS | changes)
    if model_type == "gemma3_text" and vllm.__version_tuple__ < (0, 36):
        reference.config.sliding_window -= 1  # This vLLM takes Transformers' inclusive radius for an exclusive one.
    worker = start(tmp_path, runner="pooling")
    assert "took: attention x2," in log_lines[0]
    assert [layer.attn_backend for layer in worker.layers.values()] == [EncoderBackend] * 2
    worker.profile()
    with torch.inference_mode():
        rows = [reference(text[None, :n]).last_hidden_state[0] for text, n in zip(TEXTS, LENGTHS, strict=True)]
    for padding in 0, 6:
        assert_close(encode(worker, padding), torch.cat(rows), torch.float16)


def test_siglip_matches_transformers_with_one_plan(tmp_path, log_lines):
    reference = gemma3(tmp_path)
    worker = start(tmp_path)
    assert "vision attention x2" in log_lines[0].partition("Left")[0]
    assert "vision attention" not in log_lines[0].partition("Left")[2]
    worker.model.requires_grad_(False)
    for images in 3, 3, 1:
        pixels = torch.randn(images, 3, 16, 16).half()
        states, calls = our_calls(lambda: worker.model.vision_tower(pixels.to(DEVICE)))  # noqa: B023
        with torch.inference_mode():
            expected = reference.model.vision_tower(pixels.float()).last_hidden_state
        assert_close(states.float().cpu(), expected, torch.float16)
        assert (calls.count("plan_attention"), calls.count("varlen_attention")) == (1, 2)


@pytest.fixture
def tower(checkpoint):
    """Two layers with four query heads and two KV heads of 24."""
    config = engine_config(checkpoint())
    with set_current_vllm_config(config), set_default_torch_dtype(torch.float16):
        layers = [MMEncoderAttention(4, 24, 0.3, 2) for _ in range(2)]
    towers.take(layers, config, None, Report())
    return layers


def separately(q, k, v, lengths):
    pieces = zip(*(x.float().transpose(1, 2).split(lengths, 2) for x in (q, k, v)), strict=True)
    outputs = [F.scaled_dot_product_attention(*piece, scale=0.3, enable_gqa=True) for piece in pieces]
    return torch.cat(outputs, 2).transpose(1, 2)


@pytest.mark.parametrize("compiled", [False, True])
@torch.inference_mode()
def test_a_tower_follows_lengths_that_are_rewritten_in_place(tower, compiled):
    q, k, v = torch.randn(1, 40, 8, 24, device=DEVICE).half().split([4, 2, 2], 2)
    k = k.transpose(1, 3).contiguous().transpose(1, 3)  # which the kernel cannot read in place
    starts = torch.zeros(4, dtype=torch.int32, device=DEVICE)
    layers = [torch.compile(layer, backend="aot_eager", fullgraph=True) for layer in tower] if compiled else tower
    for lengths, bound in ([10, 10, 20], 20), ([33, 0, 7], 33), ([1, 38, 1], 0):
        starts.copy_(torch.tensor([0, *accumulate(lengths)]))
        for layer in layers:
            out = layer(q, k, v, cu_seqlens=starts, max_seqlen=torch.tensor(bound))
            assert_close(out.float(), separately(q, k, v, lengths), torch.float16)
    plans = len(towers._plans)
    del starts
    gc.collect()
    assert compiled or len(towers._plans) == plans - 1


@pytest.mark.gpu
@torch.inference_mode()
def test_a_captured_tower_follows_new_lengths(tower):
    q, k, v = torch.randn(1, 200, 8, 24, device=DEVICE).half().split([4, 2, 2], 2)
    starts = torch.tensor([0, 100, 200], dtype=torch.int32, device=DEVICE)
    tower[0](q, k, v, starts, torch.tensor(200))
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = tower[1](q, k, v, starts, torch.tensor(200))
    starts.copy_(torch.tensor([0, 130, 150]))
    graph.replay()
    expected = separately(q[:, :150], k[:, :150], v[:, :150], [130, 20])
    assert_close(out.float(), F.pad(expected, (0, 0, 0, 0, 0, 50)), torch.float16)


@torch.inference_mode()
def test_more_sequences_than_a_plan_holds_go_to_stock_code(tower):
    q, k, v = torch.randn(16385, 2, 8, 24, device=DEVICE).half().split([4, 2, 2], 2)
    assert_close(tower[0](q, k, v).float(), separately(q, k, v, [2]), torch.float16)


def test_a_tower_in_vllms_graphs_stays_stock(checkpoint, tower):
    config, report = engine_config(checkpoint()), Report()
    config.compilation_config.cudagraph_mm_encoder = True
    towers.take(tower, config, None, report)
    assert "Left to stock: vision attention x2 (the tower runs in CUDA graphs)" in str(report)
