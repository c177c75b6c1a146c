"""Random attention batches in poisoned paged caches, with their fp64 results."""

from collections import defaultdict
from itertools import accumulate

import pytest
import torch
from visibility import visible_keys

import fastbackend
from fastbackend.ops.chips import HOPPER, max_head_size

from .compare import Expected, Failures
from .memory import E4M3, assert_padding_untouched, padded, poison, poisoned

LAYOUTS = ["halves", "head_major", "separate", "gapped"]
# The approximate exp2, log2 and tanh instructions cost the LSE this much where PyTorch's fp32 is nearly exact.
LSE_SLACK = 1e-3


def hints(device):
    """Values of `max_query_len` that reach both tile shapes."""
    return (None,) if torch.device(device).type == "cpu" else (1, 1 << 20)


def skip_if_only_hopper_takes(size, device):
    if torch.device(device).type == "cuda":
        largest = max_head_size(torch.cuda.get_device_capability())
        if largest < size <= max_head_size(HOPPER):
            pytest.skip(f"this GPU's attention kernel takes head sizes up to {largest}")


def poisoned_caches(layout, pages, page, kv_heads, size, dtype, device):
    """K and V as [pages, page, kv_heads, size]."""
    if layout == "halves":
        return poisoned((pages, page, kv_heads, 2 * size), dtype, device).split(size, -1)
    if layout == "head_major":
        return poisoned((pages, kv_heads, page, 2 * size), dtype, device).transpose(1, 2).split(size, -1)
    # K and V get different page strides, so that a kernel cannot use one for both.
    gaps = (3, 1) if layout == "gapped" else (0, 0)
    return tuple(poisoned((pages, page + gap, kv_heads, size), dtype, device)[:, :page] for gap in gaps)


def dense_attention(
    q, k, v, causal=True, scale=None, window=None, softcap=None, sinks=None, k_scale=1, v_scale=1, visible=None
):
    """Textbook attention over [batch, tokens, heads, D] in the dtype of `q`. Returns the output and the LSE.

    `visible` [tokens, keys] replaces `causal` and `window`.
    """
    k, v = k * k_scale, v * v_scale
    batch, tokens, heads, size = q.shape
    keys, kv_heads = k.shape[1:3]
    scores = q.transpose(1, 2).reshape(batch, kv_heads, -1, size) @ k.permute(0, 2, 3, 1)
    scores = scores.view(batch, heads, tokens, keys) * (size**-0.5 if scale is None else scale)
    if softcap is not None:
        scores = (scores / softcap).tanh() * softcap
    if visible is None:
        visible = torch.ones(tokens, keys, dtype=torch.bool, device=q.device)
        diagonal = keys - tokens
        if causal:
            visible = visible.tril(diagonal)
        if window is not None and window < tokens + keys:
            visible = visible.triu(diagonal - window + 1).tril(diagonal + window - 1)
    scores = scores.masked_fill(~visible, -torch.inf).to(torch.promote_types(q.dtype, torch.float32))
    if sinks is not None:
        scores = torch.cat([scores, sinks.to(scores.dtype)[:, None, None].expand(batch, heads, tokens, 1)], -1)
    blind = ~visible.any(-1)
    weights = scores.softmax(-1)[..., :keys].masked_fill(blind[:, None], 0).to(q.dtype)
    out = (weights.reshape(batch, kv_heads, -1, keys) @ v.transpose(1, 2)).view(batch, heads, tokens, size)
    return out.transpose(1, 2), scores.logsumexp(-1).masked_fill(blind, -torch.inf).transpose(1, 2)


class Batch:
    """Requests of (queries, keys), on shuffled pages. Whatever no query may see is poison, `padding` rows of q too.

    `options` go to the op. Page 0 is never written, and the unused entries of the block table point to it.
    Each of `prefixes` is a number of keys and the requests that have the pages of the first one for them.
    """

    def __init__(
        self, device, requests, heads=(8, 2), size=128, page=16, layout="halves", dtype=torch.bfloat16, padding=0,
        cache_dtype=None, prefixes=(), mask=None, **options,
    ):  # fmt: skip
        skip_if_only_hopper_takes(size, device)
        self.device, self.options, self.mask = device, options, mask
        starts = [0, *accumulate(queries for queries, _ in requests)]
        self.query_start = torch.tensor(starts, dtype=torch.int32, device=device)
        self.seq_lens = torch.tensor([keys for _, keys in requests], dtype=torch.int32, device=device)
        self.q = poisoned((starts[-1] + padding, heads[0], size), dtype, device)
        self.q[: starts[-1]].normal_()

        lengths = self.seq_lens.long()
        owner = torch.repeat_interleave(lengths)
        position = torch.arange(len(owner), device=device) - (lengths.cumsum(0) - lengths)[owner]
        if window := options.get("window"):
            live = position > (lengths - self.query_start.diff())[owner] - window
            owner, position = owner[live], position[live]
        if mask and mask.chunk:
            live = position >= (lengths - self.query_start.diff())[owner] // mask.chunk * mask.chunk
            owner, position = owner[live], position[live]
        columns = max([1, *(-(-keys // page) for _, keys in requests)])
        names = torch.arange(len(requests) * columns).view(-1, columns)
        for keys, sharers in prefixes:
            names[list(sharers), : keys // page] = names[sharers[0], : keys // page].clone()
        entry_of_key = owner * columns + position // page
        used, page_of_key = names.to(device).view(-1)[entry_of_key].unique(return_inverse=True)
        pages = torch.randperm(len(used), device=device) + 1
        self.block_table = torch.zeros(len(requests), columns, dtype=torch.int32, device=device)
        self.block_table.view(-1)[entry_of_key] = pages[page_of_key].int()

        cache_shape = len(pages) + 1, page, heads[1], size
        self.k_cache, self.v_cache = poisoned_caches(layout, *cache_shape, cache_dtype or dtype, device)
        self.position = position[:, None, None]
        self._places = pages[page_of_key], position % page
        self.store(*torch.randn(2, len(position), heads[1], size, dtype=dtype, device=device))

    def store(self, k=None, v=None):
        """Set the live keys or values to anything that broadcasts to [keys, kv_heads, D], as `position` does."""
        for cache, value in (self.k_cache, k), (self.v_cache, v):
            if value is not None:
                cache[self._places] = torch.as_tensor(value, device=self.device).to(cache.dtype)

    def flatten(self, v):
        """Zero the queries, so that each output is the mean of the visible rows of `v`."""
        self.q.zero_()
        self.store(v=v)
        return self

    def tensors(self):
        names = "q", "k_cache", "v_cache", "block_table", "query_start", "seq_lens"
        return {name: getattr(self, name) for name in names}

    def empty_plan(self):
        tokens, heads, size = self.q.shape
        plan = fastbackend.AttentionPlan.empty(
            max_tokens=tokens, max_requests=len(self.seq_lens), num_heads=heads, head_size=size, device=self.device
        )
        poison(plan.work)
        poison(plan.scratch)
        return plan

    def plan(self, out=None, sharing=True):
        tokens, heads, size = self.q.shape
        band = {name: value for name, value in self.options.items() if name in ("causal", "window")}
        pages = dict(block_table=self.block_table, page_size=self.k_cache.shape[1]) if sharing else {}
        return fastbackend.plan_attention(
            self.query_start, self.seq_lens, num_tokens=tokens, num_heads=heads, num_kv_heads=self.k_cache.shape[2],
            head_size=size, out=out or self.empty_plan(), mask=self.mask, **band, **pages,
        )  # fmt: skip

    def run(self, **options):
        mask = None if options.get("plan") else self.mask
        return fastbackend.paged_attention(
            **self.tensors(), **{"return_lse": True, "mask": mask, **self.options, **options}
        )

    def results(self):
        """(label, out, lse) for each tile shape."""
        plan = self.plan()
        for hint in hints(self.device):
            poison(plan.scratch)
            yield f"max_query_len={hint}", *self.run(plan=plan, max_query_len=hint)

    def _visible(self, request, queries, keys):
        chunk, ranges, tree = self.mask
        ranges = () if ranges is None else ranges[request].tolist()
        tree = () if tree is None else tree[int(self.query_start[request]) :][:queries].tolist()
        seen = visible_keys(queries, keys, self.options.get("window"), chunk, ranges, tree)
        return torch.from_numpy(seen).to(self.device)

    def _reference(self, dtype):
        out = torch.zeros(self.q.shape, dtype=dtype, device=self.device)
        lse = torch.full(out.shape[:2], -torch.inf, dtype=torch.promote_types(dtype, torch.float32), device=self.device)
        alike = defaultdict(list)
        for request, shape in enumerate(zip(self.query_start.diff().tolist(), self.seq_lens.tolist(), strict=True)):
            if all(shape):
                alike[(*shape, request if self.mask else None)].append(request)
        page, kv_heads, size = self.k_cache.shape[1:]
        for (queries, keys, request), requests in alike.items():
            visible = self.mask and self._visible(request, queries, keys)
            elements = keys * max(kv_heads * size, queries * out.shape[1])
            for some in torch.tensor(requests, device=self.device).split(max(1, 2**26 // elements)):
                rows = self.query_start[some, None] + torch.arange(queries, device=self.device)
                pages = self.block_table[some, : -(-keys // page)]
                # Poison behind the window gets a weight of 0, which must not multiply a NaN.
                k, v = (
                    cache[pages].flatten(1, 2)[:, :keys].to(dtype).nan_to_num()
                    for cache in (self.k_cache, self.v_cache)
                )
                out[rows], lse[rows] = dense_attention(self.q[rows].to(dtype), k, v, **self.options, visible=visible)
        return out, lse

    def expected(self):
        # Over an e4m3 cache q keeps 8 significant bits, so fp16 is held to bf16's standard.
        precision = torch.bfloat16 if self.k_cache.dtype == E4M3 else self.q.dtype
        (exact, exact_lse), (plain, plain_lse) = self._reference(torch.float64), self._reference(precision)
        return Expected(exact, plain.to(self.q.dtype)), Expected(exact_lse, plain_lse, LSE_SLACK)

    def check(self, plan=None):
        """Compare the output and the LSE with fp64 under each tile shape."""
        __tracebackhide__ = True
        expected_out, expected_lse = self.expected()
        plan = plan or self.plan()

        def check_one(hint):
            tokens, heads, size = self.q.shape
            out = padded((tokens, heads * size), self.q.dtype, self.device).unflatten(1, (heads, size))
            poison(plan.scratch)
            _, lse = self.run(plan=plan, out=out, max_query_len=hint)
            expected_out.check(out, "out [token, head, channel]")
            expected_lse.check(lse, "lse [token, head]")
            assert_padding_untouched(out)

        failures = Failures()
        lengths = f"query_start={self.query_start[:12].tolist()} seq_lens={self.seq_lens[:12].tolist()}"
        for hint in hints(self.device):
            failures.run(f"max_query_len={hint} {lengths}", check_one, hint)
        failures.assert_none()
