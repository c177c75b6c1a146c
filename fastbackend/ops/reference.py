"""What each op computes, in plain PyTorch. Arithmetic is fp32, or fp64 for fp64 inputs."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

SCALE_BLOCK = 128
_LARGEST_E4M3 = 448

Stack = Callable[[int], Tensor]  # an expert's matrix


def _widen(tensor: Tensor) -> Tensor:
    return tensor if tensor.dtype == torch.float64 else tensor.float()


def _spread(scale: Tensor, shape: torch.Size) -> Tensor:
    """A matrix's scales in a form that broadcasts to it."""
    if scale.numel() == 1 or scale.dim() == 1:
        return scale.reshape(-1, 1)
    for dim, size in enumerate(shape):
        if scale.shape[dim] not in (1, size):
            scale = scale.repeat_interleave(SCALE_BLOCK, dim).narrow(dim, 0, size)
    return scale


def to_e4m3(x: Tensor, scale: Tensor | None) -> Tensor:
    scaled = x.float() if scale is None else x.float() * scale.reciprocal()
    return scaled.clamp(-_LARGEST_E4M3, _LARGEST_E4M3).to(torch.float8_e4m3fn)


def quantize(x: Tensor, scale: Tensor | None = None, block: bool = False) -> tuple[Tensor, Tensor]:
    if scale is None:
        width = SCALE_BLOCK if block else x.shape[1]
        sizes = F.pad(x.float().abs(), (0, -x.shape[1] % width)).unflatten(1, (-1, width))
        scale = sizes.amax(-1).clamp(min=2**-9) / _LARGEST_E4M3
    return to_e4m3(x, _spread(scale, x.shape)), scale


def dequantize(values: Tensor, scale: Tensor) -> Tensor:
    return values.to(scale.dtype) * _spread(scale, values.shape)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return F.linear(_widen(x), _widen(weight), None if bias is None else _widen(bias)).to(x.dtype)


def gated_linear(x: Tensor, weight: Tensor, activation: str = "silu") -> Tensor:
    gate, up = F.linear(_widen(x), _widen(weight)).tensor_split(2, dim=-1)
    return _gate(gate, up, activation).to(x.dtype)


def route(
    logits: Tensor,
    k: int,
    sigmoid: bool = False,
    renormalize: bool = True,
    bias: Tensor | None = None,
    groups: int = 1,
    top_groups: int = 1,
    scale: float = 1.0,
) -> tuple[Tensor, Tensor]:
    """Ties go to the lower index, and NaN counts as minus infinity."""

    def best_first(values: Tensor) -> Tensor:
        return values.masked_fill(values.isnan(), -torch.inf).sort(dim=-1, descending=True, stable=True).indices

    logits = _widen(logits)
    scores = logits.sigmoid() if sigmoid else logits.softmax(1)
    merits = logits if bias is None else scores + bias
    order = best_first(merits)
    if top_groups < groups:
        grouped = merits.masked_fill(merits.isnan(), -torch.inf).unflatten(1, (groups, -1))
        counted = grouped.sort(descending=True).values[..., : 1 if bias is None else 2]
        dropped = best_first(counted.sum(2)).argsort(1) >= top_groups
        order = order.gather(1, dropped.gather(1, order // grouped.shape[2]).byte().argsort(dim=1, stable=True))
    weights = scores.gather(1, order[:, :k])
    if renormalize:
        weights = weights / (weights.sum(1, keepdim=True) + 1e-20)
    return weights * scale, order[:, :k].int()


def local_ids(ids: Tensor, count: int, expert_map: Tensor | None) -> Tensor:
    """Indices of the `count` experts that are here, and -1 for the rest."""
    if expert_map is not None:
        ids = F.pad(expert_map, (0, 1), value=-1)[local_ids(ids, len(expert_map), None)]
    return ids.masked_fill((ids < 0) | (ids >= count), -1)


def _gate(gate: Tensor, up: Tensor, activation: str) -> Tensor:
    if activation == "swigluoai":
        gate = gate.clamp(max=7)
        return gate * torch.sigmoid(1.702 * gate) * (up.clamp(-7, 7) + 1)
    return (F.gelu(gate, approximate="tanh") if activation == "gelu_tanh" else F.silu(gate)) * up


def experts(
    x: Tensor,
    w13: Stack,
    w2: Stack,
    weights: Tensor,
    ids: Tensor,
    activation: str = "silu",
    w13_bias: Tensor | None = None,
    w2_bias: Tensor | None = None,
    weight_input: bool = False,
    e4m3: bool = False,
) -> Tensor:
    """`ids` are local. The gate's output and each expert's are rounded to the dtype of `x`."""

    def product(rows: Tensor, matrix: Tensor) -> Tensor:
        wide = _widen(rows)
        if e4m3:
            wide = dequantize(*quantize(rows, block=True)).to(wide.dtype)
        return F.linear(wide, matrix.to(wide.dtype))

    terms = x.new_zeros(*ids.shape, x.shape[1])
    for expert in ids[ids >= 0].unique().tolist():
        tokens, slots = (ids == expert).nonzero().unbind(1)
        sums = product(x[tokens], w13(expert)) * (weights[tokens, slots, None] if weight_input else 1)
        gate, up = (sums if w13_bias is None else sums + w13_bias[expert]).chunk(2, 1)
        sums = product(_gate(gate, up, activation).to(x.dtype), w2(expert))
        terms[tokens, slots] = (sums if w2_bias is None else sums + w2_bias[expert]).to(x.dtype)
    factors = 1 if weight_input else weights.masked_fill(ids < 0, 0)[..., None]
    return (_widen(terms) * factors).sum(1).to(x.dtype)


def rms_norm(x: Tensor, weight: Tensor | None, eps: float, weight_offset: float = 0.0) -> Tensor:
    gain = None if weight is None else _widen(weight) + weight_offset
    return F.rms_norm(_widen(x), x.shape[-1:], gain, eps).to(x.dtype)


def wide_add_rms_norm(
    x: Tensor, residual: Tensor | None, weight: Tensor, eps: float, weight_offset: float, input_weight: Tensor | None
) -> tuple[Tensor, Tensor]:
    """The norm and the sum, before they are rounded."""
    if input_weight is not None:
        x = rms_norm(x, input_weight, eps, weight_offset)
    total = _widen(x) if residual is None else _widen(x) + _widen(residual)
    return rms_norm(total, weight, eps, weight_offset), total


def rope(x: Tensor, positions: Tensor, cos_sin: Tensor, position_rows: Tensor | None = None) -> Tensor:
    if position_rows is None:
        angles = cos_sin[positions]
    else:
        angles = cos_sin.gather(0, positions[position_rows.clamp(0, len(positions) - 1).repeat(2)].T)
    cos, sin = _widen(angles).unsqueeze(1).chunk(2, dim=-1)
    low, high, rest = _widen(x).tensor_split((cos.shape[-1], angles.shape[-1]), dim=-1)
    return torch.cat([low * cos - high * sin, high * cos + low * sin, rest], dim=-1).to(x.dtype)


def write_kv(
    k: Tensor,
    v: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    slots: Tensor,
    k_scale: Tensor | None = None,
    v_scale: Tensor | None = None,
) -> None:
    pages, page_size = k_cache.shape[:2]
    rows = ((slots >= 0) & (slots < pages * page_size)).nonzero().flatten()
    place = slots[rows] // page_size, slots[rows] % page_size
    for new, cache, scale in (k, k_cache, k_scale), (v, v_cache, v_scale):
        if cache.dtype == torch.float8_e4m3fn:
            cache.view(torch.uint8)[place] = to_e4m3(new[rows], None if scale is None else scale.view(())).view(
                torch.uint8
            )
        else:
            cache[place] = new[rows]


def _unseen(sights: Tensor, keys: Tensor) -> Tensor:
    """A plan's sights are int32 [tokens, 4]: a range of keys, and 64 bits that hide some of its last keys."""
    begin, end = sights[:, :1], sights[:, 1:2]
    bit = keys - (end - 64)
    listed = (sights.view(torch.int64)[:, 1:] >> bit.clamp(0, 63)) % 2 == 1
    return (keys < begin) | (keys >= end) | (listed & (bit >= 0))


def paged_attention(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    block_table: Tensor,
    query_start: Tensor,
    seq_lens: Tensor,
    *,
    causal: bool = True,
    scale: float | None = None,
    window: int | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    k_scale: Tensor | None = None,
    v_scale: Tensor | None = None,
    sights: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Returns the output and the log-sum-exp. `sights` replace `causal` and `window`."""
    queries = _widen(q) * (q.shape[-1] ** -0.5 if scale is None else scale)
    out = torch.zeros_like(queries)
    lse = queries.new_full(q.shape[:2], -torch.inf)
    page_size, kv_heads = k_cache.shape[1:3]
    starts = query_start.tolist()
    for request, length in enumerate(seq_lens.tolist()):
        begin, end = starts[request : request + 2]
        oldest = 0 if window is None else max(0, length - (end - begin) - window + 1)
        if sights is not None and begin < end:
            oldest = int(sights[begin:end, 0].min())
        if begin == end or oldest >= length:
            continue
        keys = torch.arange(oldest, length, device=q.device)
        place = block_table[request, keys // page_size], keys % page_size
        k, v = (
            cache[place].to(queries.dtype) * (1 if factor is None else factor.view(()))
            for cache, factor in ((k_cache, k_scale), (v_cache, v_scale))
        )
        grouped = queries[begin:end].unflatten(1, (kv_heads, -1))
        scores = torch.einsum("qhgd,khd->qhgk", grouped, k)
        if softcap is not None:
            scores = softcap * torch.tanh(scores / softcap)
        age = torch.arange(length - (end - begin), length, device=q.device)[:, None, None, None] - keys
        if sights is not None:
            scores = scores.masked_fill(_unseen(sights[begin:end], keys)[:, None, None], -torch.inf)
        elif causal:
            scores = scores.masked_fill(age < 0, -torch.inf)
        if window is not None and sights is None:
            scores = scores.masked_fill(age.abs() >= window, -torch.inf)
        total = scores.logsumexp(-1)
        blind = total == -torch.inf
        if sinks is not None:
            total = torch.logaddexp(total, sinks.to(total.dtype).view(kv_heads, -1))
        weights = (scores - total.masked_fill(blind, 0)[..., None]).exp()
        out[begin:end] = torch.einsum("qhgk,khd->qhgd", weights, v).flatten(1, 2)
        lse[begin:end] = total.masked_fill(blind, -torch.inf).flatten(1)
    return out.to(q.dtype), lse
