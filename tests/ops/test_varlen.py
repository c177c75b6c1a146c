"""Attention within sequences that lie one after another."""

from itertools import accumulate, pairwise

import pytest
import torch

import fastbackend

from .batches import dense_attention, skip_if_only_hopper_takes
from .compare import DTYPES, Expected, name_of
from .graphs import capture
from .memory import poisoned

pytestmark = pytest.mark.usefixtures("poisoned_outputs")

LENGTHS = [70, 1, 0, 300, 64, 129, 5]


class Sequences:
    """q, k and v are views of one projection. The `padding` rows after the last sequence are poison."""

    def __init__(self, device, lengths, heads=(4, 4), size=64, dtype=torch.bfloat16, padding=3):
        skip_if_only_hopper_takes(size, device)
        self.starts = torch.tensor([0, *accumulate(lengths)], dtype=torch.int32, device=device)
        rows = poisoned((sum(lengths) + padding, heads[0] + 2 * heads[1], size), dtype, device)
        rows[: sum(lengths)].normal_()
        self.qkv = rows.split([heads[0], heads[1], heads[1]], 1)
        self.sizes = dict(
            num_tokens=len(rows), max_len=max(lengths), num_heads=heads[0], num_kv_heads=heads[1], head_size=size
        )

    def plan(self, **options):
        return fastbackend.plan_varlen_attention(self.starts, **self.sizes | options)

    def run(self, causal=False, window=None, **options):
        return fastbackend.varlen_attention(*self.qkv, self.plan(causal=causal, window=window), **options)

    def expected(self, **options):
        results = [torch.zeros_like(self.qkv[0], dtype=dtype) for dtype in (torch.float64, self.qkv[0].dtype)]
        for out in results:
            for begin, end in pairwise(self.starts.unique().tolist()):
                rows = (part[None, begin:end].to(out.dtype) for part in self.qkv)
                out[begin:end] = dense_attention(*rows, **{"causal": False} | options)[0][0]
        return Expected(*results)

    def check(self, **options):
        self.expected(**options).check(self.run(**options))


@pytest.mark.parametrize("dtype", DTYPES, ids=name_of)
@pytest.mark.parametrize(("heads", "size"), [((4, 4), 32), ((3, 3), 64), ((2, 2), 72), ((6, 2), 128), ((3, 1), 256)])
def test_heads(device, heads, size, dtype):
    Sequences(device, LENGTHS, heads, size, dtype).check()


@pytest.mark.parametrize(
    "options", [{"causal": True}, {"window": 65}, {"window": 1}, {"softcap": 2.0, "scale": 0.3}], ids=name_of
)
@pytest.mark.parametrize("size", [64, 128])
def test_options(device, size, options):
    Sequences(device, LENGTHS, size=size).check(sinks=torch.randn(4, device=device), **options)


@pytest.mark.parametrize("size", [64, 80])
@pytest.mark.parametrize("lengths", [[1], [64] * 9, [17, 3, 40]])
def test_short_sequences_with_no_row_after_them(device, lengths, size):
    Sequences(device, lengths, size=size, padding=0).check()


@pytest.mark.gpu
@pytest.mark.parametrize("lengths", [[8191], [33, 500, 128] * 100])
def test_large_batches(lengths):
    Sequences("cuda", lengths, (2, 2), 80).check()


def test_a_neighbour_s_nan_stays_its_own(device):
    sequences = Sequences(device, [70, 9, 200], padding=0)
    for part in sequences.qkv:
        part[70:79] = torch.nan
    assert sequences.run().isnan().flatten(1).any(1).nonzero().flatten().tolist() == list(range(70, 79))


@pytest.mark.gpu
def test_a_graph_follows_new_lengths():
    sequences = Sequences("cuda", [300, 20, 80], padding=0)
    graph, out = capture(sequences.run)
    sequences.starts.copy_(torch.tensor([0, 1, 250, 400]))
    graph.replay()
    sequences.expected().check(out)


def test_it_compiles_whole(device, monkeypatch):
    monkeypatch.undo()  # the compiler cannot trace the poisoning
    sequences = Sequences(device, [20, 7])
    sequences.expected().check(torch.compile(sequences.run, backend="aot_eager", fullgraph=True)())


def test_bad_arguments_are_refused():
    sequences = Sequences("cpu", [20, 7])
    (q, k, v), plan = sequences.qkv, sequences.plan()
    for name, arguments, options in [
        ("k", (q, k[1:], v, plan), {}),
        ("k", (q, k[0], v, plan), {}),
        ("v", (q, k, v.half(), plan), {}),
        ("v", (q, k, v[:, :2], plan), {}),
        ("num_heads", (q[:, :2], k[:, :2], v[:, :2], plan), {}),
        ("max_len", (q, k, v, sequences.plan(max_len=19)), {}),
        ("out", (q, k, v, plan), {"out": k}),
        ("scale", (q, k, v, plan), {"scale": 0.0}),
    ]:
        with pytest.raises(ValueError, match=rf"\b{name}\b"):
            fastbackend.varlen_attention(*arguments, **options)
    with pytest.raises(ValueError, match="max_len"):
        sequences.plan(max_len=-1)
    with pytest.raises(ValueError, match="seq_start"):
        fastbackend.plan_varlen_attention(sequences.starts.long(), **sequences.sizes)
