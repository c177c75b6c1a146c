"""The backends on batches that a small `Engine` would not make, against attention written out in fp64."""

from importlib import import_module
from importlib.util import find_spec
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch
from sglang.srt.layers.attention import vision
from sglang.srt.layers.radix_attention import RadixAttention
from sglang.srt.model_executor.forward_batch_info import ForwardMode
from sglang.srt.speculative import eagle_worker_common
from sglang.srt.speculative.eagle_utils import per_step_draft_out_cache_loc
from sglang.srt.speculative.ngram_info import NgramVerifyInput
from sglang.srt.speculative.spec_info import SpeculativeAlgorithm

from fastbackend.engines.report import Report
from fastbackend.engines.sglang import backend, towers
from fastbackend.engines.sglang.draft_steps import DraftSteps

HOPPER, PAGE, PAGES, REQUESTS = (9, 0), 16, 40, 4


@pytest.fixture(autouse=True)
def plain_settings(monkeypatch):
    for module in backend, towers:
        monkeypatch.setattr(module, "resolved", lambda settings: settings)
    torch.manual_seed(0)


def serve(algorithm=None, tokens=0, steps=0, branches=1, *, model="Model", size=32, cache=torch.float16, **options):
    """One layer, on a cache of random keys and values in which each request has its pages in a random order."""
    layer = RadixAttention(4, size, size**-0.5, 2, 0, **options)
    keys, values = torch.randn(2, (REQUESTS * PAGES + 1) * PAGE, 2, size).to(cache)
    pages = torch.cat([torch.zeros(PAGES), 1 + torch.randperm(REQUESTS * PAGES)])
    slots = (pages[:, None] * PAGE + torch.arange(PAGE)).int().view(REQUESTS + 1, -1)
    settings = SimpleNamespace(
        speculative_algorithm=algorithm, speculative_num_draft_tokens=tokens, speculative_num_steps=steps,
        speculative_eagle_topk=branches, max_prefill_tokens=512, chunked_prefill_size=None,
        cuda_graph_config=SimpleNamespace(prefill=SimpleNamespace(bs=None)),
    )  # fmt: skip
    pool = type("MHATokenToKVPool", (), dict(kv_cache_layout="nhd", get_kv_buffer=lambda *_: (keys, values)))()
    runner = SimpleNamespace(
        model=type(model, (torch.nn.Sequential,), {})(layer), server_args=settings, dtype=torch.float16,
        kv_cache_dtype=cache, page_size=PAGE, is_hybrid_swa=False, is_draft_worker=False, token_to_kv_pool=pool,
        req_to_token_pool=SimpleNamespace(size=REQUESTS, req_to_token=slots),
    )  # fmt: skip
    return backend.Backend(runner, HOPPER), layer, slots.long(), keys, values


def dense(q, k, v, sees=None):
    k, v = (x.double().repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    scores = torch.einsum("qhd,khd->hqk", q.double(), k) * q.shape[2] ** -0.5
    weights = (scores if sees is None else scores.masked_fill(~sees, -torch.inf)).softmax(-1)
    return torch.einsum("hqk,khd->qhd", weights, v).flatten(1)


def assert_close(found, expected):
    torch.testing.assert_close(found.double(), expected.double(), atol=3e-3, rtol=2e-3)


def batch_of(mode, lengths, padding=0, **fields):
    seq_lens = torch.tensor(lengths + [1] * padding)
    # SGLang's graph for a draft model's extend hands over its whole buffer of these.
    rows = torch.tensor([*range(1, len(lengths) + 1)] + [0] * (REQUESTS - len(lengths)))
    return SimpleNamespace(
        forward_mode=mode, batch_size=len(seq_lens), seq_lens=seq_lens, req_pool_indices=rows, **fields
    )


def extend_of(slots, cached, new, **fields):
    lengths = [before + count for before, count in zip(cached, new, strict=True)]
    written = torch.cat([row[before:after] for row, before, after in zip(slots[1:], cached, lengths, strict=False)])
    fields |= dict(extend_prefix_lens_cpu=cached, extend_seq_lens_cpu=new, extend_seq_lens=torch.tensor(new))
    return batch_of(ForwardMode.EXTEND, lengths, seq_lens_cpu=torch.tensor(lengths), out_cache_loc=written, **fields)


def verify(attention, layer, lengths, squares, q, padding=0):
    """Gives the trees as NGRAM does, or as EAGLE does. Their keys are in the cache already."""
    mask = attention.verify_mask.buffer
    if attention.speculation.ngram:
        rows = (torch.cat([square.new_ones(len(square), n), square], 1) for n, square in zip(lengths, squares))  # noqa: B905
        mask = torch.cat([part.flatten() for part in rows])
    else:
        mask.fill_(True)[: squares.numel()] = squares.flatten()
    batch = batch_of(ForwardMode.TARGET_VERIFY, lengths, padding, spec_info=NgramVerifyInput(custom_mask=mask))
    attention.init_forward_metadata(batch)
    return attention.forward(q, None, None, layer, batch)


def random_tree(size):
    sees = torch.eye(size, dtype=torch.bool)
    for node in range(1, size):
        sees[node] |= sees[torch.randint(max(0, node - 4), node, ())]
    return sees


@pytest.mark.parametrize("algorithm", ["EAGLE", "NGRAM"])
def test_the_largest_trees_on_a_shared_prefix_with_padding(algorithm):
    attention, layer, slots, keys, values = serve(algorithm, 64, 8, 8)
    slots[2, :384] = slots[1, :384]
    attention.req_to_token_pool.req_to_token.copy_(slots)
    lengths, squares = [400, 431, 1], torch.stack([random_tree(64) for _ in range(3)])
    q = torch.randn(4, 64, 4, 32).half()
    out = verify(attention, layer, lengths, squares, q.flatten(0, 1), padding=1).view(4, 64, -1)
    for request, (length, square) in enumerate(zip(lengths, squares, strict=True)):
        held, sees = slots[request + 1, : length + 64], torch.cat([square.new_ones(64, length), square], 1)
        assert_close(out[request], dense(q[request], keys[held], values[held], sees))
    assert out[3].isfinite().all()


@pytest.mark.parametrize("algorithm", ["EAGLE", "NGRAM"])
@pytest.mark.parametrize(
    ("cached", "window", "as_tree", "as_chain"),
    [(8, 3, [6.5, 7.5, 7.75], [6.5, 7.5, 8.5]), (2, -1, [1, 1.5, 1.75], [1, 1.5, 2])],
)
def test_a_window_counts_depth_and_no_mask_outlives_its_step(algorithm, cached, window, as_tree, as_chain):
    """Each value is its key's place, and the queries are zero."""
    attention, layer, slots, _, values = serve(algorithm, 3, 2, 2, sliding_window_size=window)
    values[slots[1:]] = torch.arange(slots.shape[1]).half().view(-1, 1, 1)
    fork = torch.tensor([[1, 0, 0], [1, 1, 0], [1, 0, 1]]).bool().expand(2, 3, 3)
    q = torch.zeros(6, 4, 32).half()
    assert_close(verify(attention, layer, [cached] * 2, fork, q)[:, 0], torch.tensor(as_tree * 2))
    extend = extend_of(slots, [cached] * 2, [3, 3])
    attention.init_forward_metadata(extend)
    assert_close(attention.forward(q, None, None, layer, extend)[:, 0], torch.tensor(as_chain * 2))


def draft_slots(attention, batch, branches, steps):
    """Where SGLang itself has each step write."""
    requests = SimpleNamespace(**vars(batch) | dict(req_pool_indices=batch.req_pool_indices[: batch.batch_size]))
    requests.token_to_kv_pool_allocator = SimpleNamespace(page_size=PAGE)
    runner = SimpleNamespace(token_to_kv_pool=None, spec_algorithm=SpeculativeAlgorithm.EAGLE)
    with (
        patch.object(eagle_worker_common, "duplicate_prefix_tail_to_draft_branches"),
        patch.object(eagle_worker_common, "ForwardBatch"),
    ):
        eagle_worker_common.prepare_for_draft(
            SimpleNamespace(), attention.req_to_token_pool, requests, None, runner, branches, steps
        )
    return per_step_draft_out_cache_loc(requests.out_cache_loc, batch.batch_size, branches, steps)


@pytest.mark.parametrize(("steps", "cache"), [(4, torch.float16), (20, torch.float8_e4m3fn)])
def test_each_branch_of_a_draft_sees_the_prompt_and_its_own_steps(steps, cache):
    """The last page is full, is left in the first step, and has room for four steps or just not."""
    attention, layer, slots, keys, values = serve("EAGLE", 8, steps, 3, cache=cache)
    drafter, lengths = DraftSteps(attention, attention.speculation), [32, 303, 12, 13]
    prompts = [(keys[row[:n]], values[row[:n]]) for row, n in zip(slots[1:], lengths, strict=True)]
    batch = batch_of(ForwardMode.DECODE, lengths)
    written = draft_slots(attention, batch, 3, steps)
    drafter.init_forward_metadata(batch)
    q, (k, v) = torch.randn(steps, 12, 4, 32).half(), torch.randn(2, steps, 12, 2, 32).to(cache).half()
    for step, in_step in enumerate(drafter.attn_backends):
        batch.out_cache_loc = written[step]
        out = in_step.forward(q[step], k[step], v[step], layer, batch)
        for row in range(12):
            parts = zip(prompts[row // 3], (k, v), strict=True)
            seen = (torch.cat([prompt.half(), new[: step + 1, row]]) for prompt, new in parts)
            assert_close(out[row], dense(q[step, row, None], *seen)[0])


@pytest.mark.parametrize("model", ["Gemma3ForConditionalGeneration", "Other"])
def test_only_gemma_3_sees_ahead_in_an_image(model):
    """One image is in the cache already, one is partly so, and one goes on in the next chunk."""
    attention, layer, slots, keys, values = serve(model=model)
    spans, cached, new = [[(1, 9), (12, 20), (25, 30), (33, 50)], [], [(0, 4)]], [16, 40, 0], [24, 1, 9]
    kinds = import_module(
        next(filter(find_spec, (f"sglang.srt.managers.{x}" for x in ("req_types", "schedule_batch"))))
    )
    items = [[kinds.MultimodalDataItem(modality=kinds.Modality.IMAGE, offsets=[at]) for at in row] for row in spans]
    batch = extend_of(slots, cached, new, mm_inputs=[kinds.MultimodalInputs(row) if row else None for row in items])
    attention.init_forward_metadata(batch)
    q = torch.randn(sum(new), 4, 32).half()
    outs = attention.forward(q, None, None, layer, batch).split(new)
    for request, (queries, out) in enumerate(zip(q.split(new), outs, strict=True)):
        held = slots[request + 1, : cached[request] + new[request]]
        sees = torch.ones(len(held), len(held)).tril().bool()
        for first, last in spans[request] if model == "Gemma3ForConditionalGeneration" else ():
            sees[first : last + 1, first : last + 1] = True
        assert_close(out, dense(queries, keys[held], values[held], sees[cached[request] :]))


def test_an_fp8_cache_at_head_size_256():
    attention, layer, slots, keys, values = serve(size=256, cache=torch.float8_e4m3fn)
    batch, q, (k, v) = extend_of(slots, [20], [5]), torch.randn(5, 4, 256).half(), torch.randn(2, 5, 2, 256).half()
    attention.init_forward_metadata(batch)
    out, held = attention.forward(q, k, v, layer, batch), slots[1, :25]
    assert torch.equal(values[held[20:]].half(), v.to(values.dtype).half())
    assert_close(out, dense(q, keys[held], values[held], torch.ones(5, 25).tril(20).bool()))


@pytest.fixture
def tower(monkeypatch):
    """Two layers as they are on a Hopper, without their projections. FA3 gives None."""
    monkeypatch.setattr(vision, "flash_attn_func", lambda *arguments, **options: None, raising=False)

    def bare(kind, **attributes):
        torch.nn.Module.__init__(module := kind.__new__(kind))
        vars(module).update(attributes)
        return module

    layers = [bare(vision.VisionAttention, head_size=72, qkv_backend=bare(vision.VisionFlash3Attention)) for _ in "ab"]
    runner = SimpleNamespace(dtype=torch.float16, server_args=None)
    towers.take_towers(layers, runner, HOPPER, None, report := Report())
    assert "took: vision attention x2." in str(report)
    return [layer.qkv_backend for layer in layers]


def test_a_tower_plans_once_in_each_pass(tower):
    starts = torch.zeros(4, dtype=torch.int32)
    q, k, v = torch.randn(90, 3, 2, 72).half().unbind(1)
    for lengths, window in ([20, 69, 1], -1), ([20, 1, 69], -1), ([69, 20, 1], 4):
        starts[1:] = torch.tensor(lengths).cumsum(0)
        images, places = torch.arange(3).repeat_interleave(torch.tensor(lengths)), torch.arange(90)
        sees = (images[:, None] == images) & ((places[:, None] - places).abs() <= window % 91)
        with patch.object(towers, "plan_varlen_attention", wraps=towers.plan_varlen_attention) as plan:
            for layer in tower:
                out = layer.forward(q=q, k=k, v=v, cu_seqlens=starts, bsz=1, seq_len=90, window_size=(window, window))
                assert_close(out.flatten(1), dense(q, k, v, sees))
        assert plan.call_count == 1


def test_a_tower_leaves_a_lopsided_window_to_stock(tower):
    q = torch.randn(8, 2, 72).half()
    assert tower[0].forward(q=q, k=q, v=q, cu_seqlens=None, bsz=2, seq_len=4, window_size=(2, 0)) is None
