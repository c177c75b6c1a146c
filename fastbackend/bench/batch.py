"""Attention batches: their description, and their tensors in vLLM's paged layout."""

import math
import re
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from fastbackend.bench import timing
from fastbackend.bench.pool import Pool
from fastbackend.ops import reference

PAGE_SIZE = 16
# Groups, requests, queries, shared keys and own keys. The first and the fourth come together or not at all.
TERM = re.compile(r"(?:(\d+)x)?(\d+)x(\d+)/(?(1)(\d+),)(\d+)")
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

    @classmethod
    def parse(cls, name: str, heads: int = 32, kv_heads: int = 8, head_size: int = 128) -> "AttentionCase":
        """Read terms joined by +, as in `63x1/512+1x2048/2048`, and then options that each follow an @.

        A term is REQUESTSxQUERIES/KEYS, or GROUPSxREQUESTSxQUERIES/SHARED,OWN for requests with a common prefix. The
        options are HEADS/KV_HEADS/HEAD_SIZE, qFACTOR for sharper logits, and capLIMIT.
        """
        terms, *options = name.split("@")
        case = cls(name, (), (), heads, kv_heads, head_size)
        for term in terms.split("+"):
            case = case._with_term(term)
        for option in options:
            if match := re.fullmatch(r"([1-9]\d*)/([1-9]\d*)/([1-9]\d*)", option):
                case = case._replace(heads=int(match[1]), kv_heads=int(match[2]), head_size=int(match[3]))
            elif match := re.fullmatch(r"(q|cap)([1-9]\d*)", option):
                value = int(match[2])
                case = case._replace(q_scale=value) if match[1] == "q" else case._replace(softcap=value)
            else:
                raise ValueError(
                    f"case {name!r} has an option other than HEADS/KV_HEADS/HEAD_SIZE, qFACTOR or capLIMIT"
                )
        if case.heads % case.kv_heads:
            raise ValueError(f"heads ({case.heads}) must be a multiple of KV heads ({case.kv_heads})")
        return case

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
        return max(self.queries) <= _MOST_DECODE_QUERIES

    @property
    def flops(self) -> int:
        visible = sum(new * total - new * (new - 1) // 2 for new, total in zip(self.queries, self.keys, strict=True))
        return 4 * visible * self.heads * self.head_size

    @property
    def traffic(self) -> int:
        keys = sum(self.keys) - sum(shared * (len(requests) - 1) for shared, requests in self.prefixes)
        return self.head_size * ((2 if self.fp8 else 4) * keys * self.kv_heads + 4 * sum(self.queries) * self.heads)


class Batch:
    """`q`, a shuffled block table, and a cache of its own for each call of a run."""

    def __init__(self, case: AttentionCase, pool: Pool) -> None:
        rows = [torch.arange(math.ceil(keys / PAGE_SIZE)) + (request << 32) for request, keys in enumerate(case.keys)]
        for shared, requests in case.prefixes:
            for request in requests:
                rows[request][: shared // PAGE_SIZE] = rows[requests[0]][: shared // PAGE_SIZE]
        # Engines do not keep the requests of a prefix together.
        order = torch.randperm(len(rows)).tolist() if case.prefixes else range(len(rows))
        queries, keys = (tuple(lengths[request] for request in order) for lengths in (case.queries, case.keys))
        self.case = case = case._replace(queries=queries, keys=keys)
        self.page_counts = [len(rows[request]) for request in order]
        distinct, page_of_entry = torch.cat([rows[request] for request in order]).unique(return_inverse=True)
        pages = len(distinct)
        most = timing.run_length(case.flops, case.traffic)
        self.caches = pool.copies(most, pages, PAGE_SIZE, case.kv_heads, 2 * case.head_size, fp8=case.fp8)
        self.k_caches, self.v_caches = (half.unbind() for half in self.caches.chunk(2, dim=-1))
        self.count = len(self.caches)
        self.q = torch.randn(sum(case.queries), case.heads, case.head_size, dtype=torch.bfloat16, device=pool.device)
        self.q *= case.q_scale
        if case.fp8:  # so that a peer which rounds q computes the same thing
            self.q.copy_(self.q.to(self.caches.dtype))
        page_ids = torch.randperm(pages, dtype=torch.int32)[page_of_entry]
        self.page_ids = page_ids.to(pool.device)
        self.block_table = pad_sequence(list(page_ids.split(self.page_counts)), batch_first=True).to(pool.device)
        self.query_start = torch.tensor([0, *accumulate(case.queries)], dtype=torch.int32, device=pool.device)
        self.seq_lens = torch.tensor(case.keys, dtype=torch.int32, device=pool.device)

    def expected(self) -> Tensor:
        out = self.q.float()
        requests = zip(out.split(self.case.queries), self.block_table.split(1), self.case.keys, strict=True)
        for rows, table, keys in requests:
            # From the longest piece to the shortest, so that each fits in the memory that the last one freed.
            for piece in reversed(rows.split(_REFERENCE_QUERIES)):
                lengths = torch.tensor([0, len(piece)]), torch.tensor([keys])
                caches = self.k_caches[-1], self.v_caches[-1]
                piece.copy_(reference.paged_attention(piece, *caches, table, *lengths, softcap=self.case.softcap)[0])
                keys -= len(piece)
        return out
