"""Attention batches: their description, and their tensors in vLLM's paged layout."""

import math
import re
from collections import Counter
from collections.abc import Iterator
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from fastbackend.bench import timing
from fastbackend.bench.masks import MOST_TREE_TOKENS, Pattern
from fastbackend.bench.measure import TOLERANCE
from fastbackend.bench.pool import Pool

PAGE_SIZE = 16
# Groups, requests, queries, shared keys and own keys. The first and the fourth come together or not at all.
TERM = re.compile(r"(?:(\d+)x)?(\d+)x(\d+)/(?(1)(\d+),)(\d+)")
# An option's name, and the field that takes its number.
_NUMBERS = {"q": "q_scale", "cap": "softcap", "page": "page_size"}
_MASKS = {"window": "window", "chunk": "chunk", "ranges": "span", "tree": "branches"}
_OPTIONS = "HEADS/KV_HEADS/HEAD_SIZE, qFACTOR, capLIMIT, pageN, windowN, chunkN, rangesN, treeN, encoder, sinks or fp8"
_MOST_DECODE_QUERIES = 8
_REFERENCE_QUERIES = 512  # a long prefill's whole score matrix does not fit in memory


class AttentionCase(NamedTuple):
    name: str
    queries: tuple[int, ...]  # of each request
    keys: tuple[int, ...]
    heads: int
    kv_heads: int
    head_size: int
    fp8: bool = False  # of the cache
    prefixes: tuple[tuple[int, range], ...] = ()  # their keys, and the requests that share them
    q_scale: int = 1
    softcap: int | None = None
    group: str | None = None  # in the report
    pattern: Pattern = Pattern()
    sinks: bool = False
    page_size: int = PAGE_SIZE

    @classmethod
    def parse(cls, name: str, heads: int = 32, kv_heads: int = 8, head_size: int = 128) -> "AttentionCase":
        """Read terms joined by +, as in `63x1/512+1x2048/2048`, and then options that each follow an @.

        A term is REQUESTSxQUERIES/KEYS, or GROUPSxREQUESTSxQUERIES/SHARED,OWN for requests with a common prefix. The
        options are HEADS/KV_HEADS/HEAD_SIZE, qFACTOR for sharper logits, capLIMIT, pageN, sinks and fp8, and the masks
        of `Pattern`: windowN, chunkN, rangesN, treeN and encoder.
        """
        terms, *options = name.split("@")
        case = cls(name, (), (), heads, kv_heads, head_size)
        for term in terms.split("+"):
            case = case._with_term(term)
        for option in options:
            case = case._with_option(option)
        case.check()
        return case

    def check(self) -> None:
        mask = self.pattern
        if self.heads % self.kv_heads:
            raise ValueError(f"heads ({self.heads}) must be a multiple of KV heads ({self.kv_heads})")
        if self.page_size not in (2**power for power in range(4, 13)):
            raise ValueError(f"case {self.name!r} needs a page size that is a power of two from 16 to 4096")
        if mask.span and mask.branches:
            raise ValueError(f"case {self.name!r} cannot have both ranges and a tree")
        if mask.branches and max(self.queries) > MOST_TREE_TOKENS:
            raise ValueError(f"case {self.name!r} needs QUERIES <= {MOST_TREE_TOKENS} for a tree")
        cached = self.queries != self.keys or self.fp8 or self.page_size != PAGE_SIZE
        if mask.encoder and (cached or mask.chunk or mask.span or mask.branches):
            raise ValueError(
                f"case {self.name!r} is an encoder: it needs QUERIES = KEYS, and has no cache and no mask but a window"
            )

    def _with_option(self, option: str) -> "AttentionCase":
        if match := re.fullmatch(r"([1-9]\d*)/([1-9]\d*)/([1-9]\d*)", option):
            return self._replace(heads=int(match[1]), kv_heads=int(match[2]), head_size=int(match[3]))
        if option in ("fp8", "sinks"):
            return self._replace(fp8=self.fp8 or option == "fp8", sinks=self.sinks or option == "sinks")
        if option == "encoder":
            return self._replace(pattern=self.pattern._replace(encoder=True))
        match = re.fullmatch(r"([a-z]+)([1-9]\d{0,8})", option)
        if not match or match[1] not in _NUMBERS | _MASKS:
            raise ValueError(f"case {self.name!r} has an option other than {_OPTIONS}")
        change: dict[str, Any] = {(_NUMBERS | _MASKS)[match[1]]: int(match[2])}
        return (
            self._replace(**change) if match[1] in _NUMBERS else self._replace(pattern=self.pattern._replace(**change))
        )

    def _with_term(self, term: str) -> "AttentionCase":
        if not (match := TERM.fullmatch(term)):
            raise ValueError(
                f"case {self.name!r} must be terms REQUESTSxQUERIES/KEYS joined by +, such as 8x1/4096, "
                "or GROUPSxREQUESTSxQUERIES/SHARED,OWN"
            )
        groups, requests, new, shared, own = int(match[1] or 1), *map(int, match.groups("0")[1:])
        if min(groups, requests) < 1 or not 1 <= new <= own:
            raise ValueError(f"case {self.name!r} needs REQUESTS >= 1 and 1 <= QUERIES <= KEYS in every term")
        firsts = range(len(self.keys), len(self.keys) + groups * requests, requests) if shared else ()
        return self._replace(
            queries=self.queries + (new,) * groups * requests,
            keys=self.keys + (shared + own,) * groups * requests,
            prefixes=(*self.prefixes, *((shared, range(first, first + requests)) for first in firsts)),
        )

    def __str__(self) -> str:
        return self.name

    @property
    def is_decode(self) -> bool:
        return not self.pattern.encoder and (max(self.queries) <= _MOST_DECODE_QUERIES or bool(self.pattern.branches))

    @property
    def tolerance(self) -> float:
        """Tensor cores keep about 14 bits of a sum of e4m3 products, so a logit's error grows with its size."""
        return TOLERANCE + self.fp8 * self.q_scale * self.head_size / 2**15

    @property
    def negligible(self) -> float:
        """In bf16 our kernel may drop keys that each weigh under 2^-34 of a sink. Values are at most a few units."""
        return 2**-30 * self.sinks

    def _bounds(self) -> Iterator[tuple[int, int, Tensor, Tensor]]:
        """For each size of request: how many there are, their keys, and `Pattern.bounds`."""
        for (new, total), count in Counter(zip(self.queries, self.keys, strict=True)).items():
            yield count, total, *self.pattern.bounds(new, total)

    @property
    def flops(self) -> int:
        visible = sum(count * int((end - first).sum()) for count, _, first, end in self._bounds())
        return 4 * visible * self.heads * self.head_size

    @property
    def traffic(self) -> int:
        keys = sum(count * (total - int(first[0])) for count, total, first, _ in self._bounds())
        if not (self.pattern.window or self.pattern.chunk):
            keys -= sum(shared * (len(requests) - 1) for shared, requests in self.prefixes)
        return self.head_size * ((2 if self.fp8 else 4) * keys * self.kv_heads + 4 * sum(self.queries) * self.heads)


class Batch:
    """`q`, a shuffled block table, and a cache of its own for each call of a run.

    An encoder's cache has a page for each token, in order, and so is its keys and values.
    """

    def __init__(self, case: AttentionCase, pool: Pool, run_us: float = timing.RUN_US) -> None:
        case.check()
        self.page_size = size = 1 if case.pattern.encoder else case.page_size
        rows = [torch.arange(math.ceil(keys / size)) + (request << 32) for request, keys in enumerate(case.keys)]
        for shared, requests in case.prefixes:
            for request in requests:
                rows[request][: shared // size] = rows[requests[0]][: shared // size]
        # Engines do not keep the requests of a prefix together.
        order = torch.randperm(len(rows)).tolist() if case.prefixes else range(len(rows))
        queries, keys = (tuple(lengths[request] for request in order) for lengths in (case.queries, case.keys))
        self.case = case = case._replace(queries=queries, keys=keys)
        self.page_counts = [len(rows[request]) for request in order]
        distinct, page_of_entry = torch.cat([rows[request] for request in order]).unique(return_inverse=True)
        pages = len(distinct)
        most = timing.run_length(case.flops, case.traffic, run_us)
        self.caches = pool.copies(most, pages, size, case.kv_heads, 2 * case.head_size, fp8=case.fp8)
        self.k_caches, self.v_caches = (half.unbind() for half in self.caches.chunk(2, dim=-1))
        self.count = len(self.caches)
        self.q = torch.randn(sum(case.queries), case.heads, case.head_size, dtype=torch.bfloat16, device=pool.device)
        self.q *= case.q_scale
        if case.fp8:  # so that a peer which rounds q computes the same thing
            self.q.copy_(self.q.to(self.caches.dtype))
        # Near the log-sum-exp of a thousand keys, so that they show in the output.
        self.sinks = 7 + torch.randn(case.heads, dtype=torch.bfloat16, device=pool.device) if case.sinks else None
        page_ids = (page_of_entry if case.pattern.encoder else torch.randperm(pages)[page_of_entry]).int()
        self.page_ids = page_ids.to(pool.device)
        self.block_table = pad_sequence(list(page_ids.split(self.page_counts)), batch_first=True).to(pool.device)
        self.query_start = torch.tensor([0, *accumulate(case.queries)], dtype=torch.int32, device=pool.device)
        self.seq_lens = torch.tensor(case.keys, dtype=torch.int32, device=pool.device)

    def keys_and_values(self, index: int) -> tuple[Tensor, Tensor]:
        """[slots, kv_heads, D] each."""
        return self.k_caches[index].flatten(0, 1), self.v_caches[index].flatten(0, 1)

    def ranges(self) -> Tensor | None:
        """As `Mask` takes them."""
        if not self.case.pattern.span:
            return None
        rows = [torch.tensor(self.case.pattern.ranges(keys) or [(0, 0)], dtype=torch.int32) for keys in self.case.keys]
        return pad_sequence(rows, batch_first=True).to(self.q.device)

    def tree(self) -> Tensor | None:
        """As `Mask` takes it."""
        if not self.case.pattern.branches:
            return None
        longest = max(self.case.queries)
        bits = (self.case.pattern.ancestors(longest).long() << torch.arange(longest)).sum(1)
        return torch.cat([bits[:new] for new in self.case.queries]).to(self.q.device)

    def expected(self) -> Tensor:
        case, out = self.case, self.q.float()
        for rows, table, total in zip(out.split(case.queries), self.block_table, case.keys, strict=True):
            k, v = (
                self.caches[-1][table[: math.ceil(total / self.page_size)]].flatten(0, 1)[:total].float().chunk(2, -1)
            )
            for start in range(0, len(rows), _REFERENCE_QUERIES):
                piece = slice(start, start + _REFERENCE_QUERIES)
                rows[piece] = self._attend(rows[piece], k, v, case.pattern.visible(len(rows), total, piece, out.device))
        return out

    def _attend(self, q: Tensor, k: Tensor, v: Tensor, visible: Tensor) -> Tensor:
        case = self.case
        scores = torch.einsum("qhgd,khd->hgqk", q.unflatten(1, (case.kv_heads, -1)) * case.head_size**-0.5, k)
        if case.softcap:
            scores.div_(case.softcap).tanh_().mul_(case.softcap)
        total = scores.masked_fill_(~visible, -torch.inf).logsumexp(-1, keepdim=True)
        if self.sinks is not None:
            total = total.logaddexp(self.sinks.float().view(case.kv_heads, -1, 1, 1))
        return torch.einsum("hgqk,khd->qhgd", scores.sub_(total).exp_(), v).flatten(1, 2)
