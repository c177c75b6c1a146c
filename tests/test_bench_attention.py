"""The attention benchmark's masks. Without a GPU, the reference op stands in for the kernels that vLLM brings."""

import json
import sys
from types import SimpleNamespace

import pytest
import torch
from test_bench import clock, cpu_commands, cpu_pool  # noqa: F401

from fastbackend.bench import batch, peers, vllm_peers
from fastbackend.bench.attention import NAMED_GROUPS, attention_cases, ours
from fastbackend.bench.batch import AttentionCase, Batch
from fastbackend.bench.measure import OURS, mismatch
from fastbackend.cli import main
from fastbackend.ops import reference

SUITES = "chunks", "ranges", "trees", "encoders", "head96", "fp8-256"
WINDOWS = ["2x1/70+1x21/50@window9@sinks@cap5", "1x3/100+1x40/40@fp8@page32"]
CHUNKS = ["2x1/70+1x41/50+1x2/33@chunk16", "1x41/70@chunk32@window20"]
TREES = ["2x7/40+1x3/18+1x1/5@tree2", "1x2x64/32,70@tree3"]
ENCODERS = ["2x20/20+1x1/1+1x70/70@encoder", "2x20/20@encoder@window4@sinks"]
RANGES = ["1x30/30+1x9/20+1x1/3@ranges8", "1x40/45@ranges16@window5"]


def small(name):
    return Batch(AttentionCase.parse(name, 4, 2, 16), cpu_pool(1))


def assert_right(contender, data):
    assert mismatch(contender.call(data.count - 1), data.expected()) is None


@pytest.mark.parametrize("name", [*WINDOWS, *CHUNKS, *TREES, "2x7/40@tree2@window3@chunk16", *ENCODERS, *RANGES])
def test_our_ops_give_what_the_benchmark_expects(name, monkeypatch):
    monkeypatch.setattr(batch, "_REFERENCE_QUERIES", 8)
    data = small(name)
    assert_right(ours(data), data)
    case = data.case
    masks = [case.pattern.visible(*sizes, slice(None), "cpu") for sizes in zip(case.queries, case.keys, strict=True)]
    assert case.flops == 4 * 4 * 16 * sum(mask.sum() for mask in masks)


@pytest.mark.parametrize(
    "name, rows",
    [
        ("1x3/5@chunk3", "11100 00010 00011"),
        ("1x5/5@ranges2@window2", "10000 11000 01110 00110 00011"),
        ("1x4/5@tree2", "11000 11100 11010 11101"),
        ("1x4/4@encoder@window2", "1100 1110 0111 0011"),
    ],
)
def test_masks(name, rows):
    case = AttentionCase.parse(name)
    visible = case.pattern.visible(*case.queries, *case.keys, slice(None), "cpu")
    assert ["".join(map(str, row)) for row in visible.int().tolist()] == rows.split()


def test_keys_behind_a_chunk_are_no_traffic():
    assert AttentionCase.parse("1x1/100@chunk32").traffic == AttentionCase.parse("1x1/4").traffic


@pytest.mark.parametrize(
    "name, limit",
    [
        ("1x65/99@tree2", "QUERIES <= 64"),
        ("1x8/9@tree2@ranges4", "both ranges and a tree"),
        ("1x8/9@encoder", "QUERIES = KEYS"),
        ("1x8/8@encoder@fp8", "has no cache"),
        ("1x8/8@page24", "power of two"),
        ("1x8/8@window0", "an option other than"),
    ],
)
def test_cases_without_a_meaning_are_refused(name, limit):
    with pytest.raises(ValueError, match=limit):
        AttentionCase.parse(name)


def flash_attn_varlen_func(
    q, k, v, *, max_seqlen_q, cu_seqlens_q, max_seqlen_k, cu_seqlens_k=None, seqused_k=None, causal=False, window_size,
    softcap, block_table=None, return_softmax_lse=False, out=None, scheduler_metadata=None, num_splits=0, fa_version,
    s_aux,
):  # fmt: skip
    if block_table is None:
        k, v, seqused_k = k[:, None], v[:, None], cu_seqlens_k.diff()
        block_table = cu_seqlens_k[:-1, None] + torch.arange(max_seqlen_k)
    assert cu_seqlens_q.diff().max() <= max_seqlen_q and seqused_k.max() <= max_seqlen_k
    left, right = window_size
    assert right == (min(left, 0) if causal else left)
    result, lse = reference.paged_attention(
        q.float(), k, v, block_table, cu_seqlens_q, seqused_k, causal=causal, window=left + 1 or None,
        softcap=softcap or None, sinks=s_aux,
    )  # fmt: skip
    return (result, lse.T) if return_softmax_lse else out.copy_(result)


def merge(out, first, first_lse, second, second_lse):
    out.copy_(first.lerp(second, (second_lse - first_lse).sigmoid().T[..., None]))


@pytest.fixture
def flash_attention(monkeypatch):
    library = SimpleNamespace(flash_attn_varlen_func=flash_attn_varlen_func, get_scheduler_metadata=lambda **_: None)
    monkeypatch.setattr(vllm_peers, "_flash_attention", lambda: library)
    monkeypatch.setattr(vllm_peers, "_merge", lambda: merge)


@pytest.mark.parametrize("name", [*WINDOWS, *CHUNKS[:1], *TREES, *ENCODERS])
def test_fa3_is_asked_for_the_same_attention(flash_attention, monkeypatch, name):
    if "chunk" in name:
        utilities = pytest.importorskip("vllm.v1.attention.backends.utils")
        monkeypatch.setattr(utilities, "async_tensor_h2d", torch.as_tensor)  # It pins memory.
    data = small(name)
    assert_right(vllm_peers.fa3(data), data)


def test_the_stock_peer_of_each_suite(monkeypatch):
    utilities = SimpleNamespace(FA4_SM90_FP8_HEAD_SIZES=(256,))
    monkeypatch.setitem(sys.modules, "vllm.v1.attention.backends", SimpleNamespace(fa_utils=utilities))
    monkeypatch.setattr(peers, "find_spec", lambda package: package != "flashinfer")
    added = {suite: peers.installed_peers(attention_cases([suite], 32, 8, 128))[2:] for suite in NAMED_GROUPS}
    assert {suite: names for suite, names in added.items() if names} == {"ranges": ["triton"], "fp8-256": ["fa4"]}
    del utilities.FA4_SM90_FP8_HEAD_SIZES
    assert peers.stock_peer(AttentionCase.parse("1x1/8@4/2/256@fp8")) == "fa3"


def test_a_peer_without_the_mask_is_absent(cpu_commands, flash_attention, tmp_path):  # noqa: F811
    figures, cases = tmp_path / "attention.json", "2x20/20@encoder 2x20/20@ranges4 2x1/20@fp8"
    command = f"bench attention --cases {cases} --heads 4 --kv-heads 2 --head-size 64 --json {figures}"
    assert main(f"{command} --peers fa3 cudnn".split()) == 0
    ratios = [case["ratios"] for case in json.loads(figures.read_text())["cases"]]
    assert ratios == [{"fa3": 1, "cudnn": 1}, {"fa3": None, "cudnn": None}, {"fa3": 1, "cudnn": None}]


@pytest.mark.gpu
@pytest.mark.hopper
@pytest.mark.parametrize("suite", SUITES)
def test_a_suite_runs_beside_its_stock_peer(suite, tmp_path):
    pytest.importorskip("vllm.vllm_flash_attn")
    figures, case = tmp_path / "figures.json", NAMED_GROUPS[suite][0]
    peer = peers.stock_peer(AttentionCase.parse(case))
    assert main(f"bench attention --cases {case} --peers {peer} --json {figures}".split()) == 0
    [result] = json.loads(figures.read_text())["cases"]
    assert [result["measurements"][name]["error"] for name in (OURS, peer)] == [None, None]
