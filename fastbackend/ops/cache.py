"""Ops that write the paged KV cache."""

from typing import Any

from torch import Tensor

from fastbackend.ops import reference
from fastbackend.ops.library import define_op, launch
from fastbackend.ops.quantize import cache_scale_arguments


def _write_kv(*arguments: Any) -> None:
    if not launch("write_kv", *arguments):
        reference.write_kv(*arguments)


def _rope_write_kv(*arguments: Any) -> None:
    if launch("rope_write_kv", *arguments):
        return
    q, k, v, positions, cos_sin, position_rows, q_weight, k_weight, normalize_v, eps, weight_offset, *cache = arguments

    def rotated(x: Tensor, weight: Tensor | None) -> Tensor:
        wide = x if weight is None else reference.rms_norm(x.float(), weight, eps, weight_offset)
        return reference.rope(wide, positions.clamp(0, len(cos_sin) - 1), cos_sin, position_rows).to(x.dtype)

    q.copy_(rotated(q, q_weight))
    reference.write_kv(rotated(k, k_weight), reference.rms_norm(v, None, eps) if normalize_v else v, *cache)


_CACHE = "Tensor(a!) k_cache, Tensor(b!) v_cache, Tensor slots, Tensor? k_scale, Tensor? v_scale"
_write_kv_op = define_op(f"write_kv(Tensor k, Tensor v, {_CACHE}) -> ()", _write_kv)
_rope_write_kv_op = define_op(
    "rope_write_kv(Tensor(c!) q, Tensor k, Tensor v, Tensor positions, Tensor cos_sin, Tensor? position_rows, "
    f"Tensor? q_weight, Tensor? k_weight, bool normalize_v, float eps, float weight_offset, {_CACHE}) -> ()",
    _rope_write_kv,
)


def write_kv(
    k: Tensor,
    v: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    slots: Tensor,
    *,
    k_scale: Tensor | float | None = None,
    v_scale: Tensor | float | None = None,
) -> None:
    """Store row i of `k` and `v` [tokens, kv_heads, D] at `slots[i]`, which is `page * page_size + offset`.

    A slot outside the cache, such as -1, is skipped, and so are rows past the end of `slots`.
    E4m3 caches get the values divided by `k_scale` and `v_scale`, saturated.
    """
    _write_kv_op(k, v, k_cache, v_cache, slots, *cache_scale_arguments(k_scale, v_scale, k))


def rope_write_kv(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    positions: Tensor,
    cos_sin: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    slots: Tensor,
    *,
    k_scale: Tensor | float | None = None,
    v_scale: Tensor | float | None = None,
    q_weight: Tensor | None = None,
    k_weight: Tensor | None = None,
    normalize_v: bool = False,
    eps: float = 1e-6,
    weight_offset: float = 0.0,
    position_rows: Tensor | None = None,
) -> None:
    """Rotate `q` in place, and store the rotated `k` and plain `v` as `write_kv` does. `k` itself is left as it was.

    Row p of `cos_sin` [positions, R] holds the R/2 cosines of position p and then its sines. Of a head's first R
    channels, i is paired with i + R/2. Positions are clamped to the table. With `position_rows` [R/2], `positions` is
    [rows, tokens], and frequency i reads row `position_rows[i]`.

    `q_weight` and `k_weight` [D] give each head an `rms_norm` before the rotation. `normalize_v` has no weight.
    """
    _rope_write_kv_op(
        q, k, v, positions, cos_sin, position_rows, q_weight, k_weight, normalize_v, eps, weight_offset, k_cache,
        v_cache, slots, *cache_scale_arguments(k_scale, v_scale, k),
    )  # fmt: skip
