"""One of a layer's two stacks of matrices: what it may hold, and how it is made ready for `experts`."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from fastbackend import PackedWeight, pack_fp4, pack_int4
from fastbackend.engines.experts.formats import Format
from fastbackend.engines.held import move_into
from fastbackend.engines.saving import note_rearranged
from fastbackend.engines.support import int4_linear_objection

_BLOCK, _MX_GROUP = 128, 32


@dataclass
class Stack:
    """`count` matrices of `n` by `k`, in the parameters of `layer` whose names begin with `name`."""

    layer: Any
    name: str  # w13 or w2
    stored: Format
    count: int
    n: int
    k: int
    dtype: torch.dtype
    group_size: int
    interleaved: bool
    bias_name: str

    def given(self, part: str | None) -> Any:
        """A parameter that the engine made, or None."""
        return part and getattr(self.layer, f"{self.name}_{part}", None)

    def objection(self) -> str | None:
        if self.given(self.stored.weight) is None or (self.stored.scale and self.given(self.stored.scale) is None):
            return "the weights are laid out for another kernel"
        if self.stored.read_codes:
            return self._four_bit_objection()
        weight, scale = self.given(self.stored.weight), self.given(self.stored.scale)
        if weight.shape != (self.count, self.n, self.k) or not weight.is_contiguous():
            return "the weights are laid out for another kernel"
        if weight.dtype != (self.dtype if scale is None else torch.float8_e4m3fn):
            return f"the weight is {weight.dtype}"
        return None if scale is None else self._scale_objection(scale)

    def _scale_objection(self, scale: Tensor) -> str | None:
        shape, halves = tuple(scale.shape[1:]), 2 if self.name == "w13" else 1
        if scale.dtype != torch.float32:
            return f"the scales are {scale.dtype}"
        if shape in ((), (halves,), (self.n,), (self.n, 1)):
            return None
        inner = self.n // 2 if halves == 2 else self.k
        if shape != (-(-self.n // _BLOCK), -(-self.k // _BLOCK)) or inner % _BLOCK:
            return f"this rank's scales are not for whole blocks of {_BLOCK} by {_BLOCK}"
        return None

    def _four_bit_objection(self) -> str | None:
        codes, scales = self.given(self.stored.weight), self.given(self.stored.scale)
        if self.k % self._group:
            return "the input size is not a multiple of the group size"
        rows, groups = self._by_row(scales).shape[1:]
        if (bits := codes.nbytes * 8 // (self.count * rows * max(groups, 1) * self._group)) != 4:
            return f"the weights have {bits} bits"
        if len(codes) != self.count or rows < self.n or groups < self.k // self._group:
            return "the weights are laid out for another kernel"
        if self.stored.kind == "FP4":
            return None if scales.dtype == torch.uint8 else f"the scales are {scales.dtype}"
        return int4_linear_objection(self.k, self._group)

    @property
    def _group(self) -> int:
        return _MX_GROUP if self.stored.kind == "FP4" else self.group_size if self.group_size > 0 else self.k

    def _by_row(self, scales: Tensor) -> Tensor:
        return scales.transpose(1, 2) if self.stored.transposed else scales

    def prepare(self) -> None:
        bias = self.given(self.bias_name)
        if bias is not None and (self.interleaved or bias.dtype != self.dtype or bias.shape[1] != self.n):
            self._hold("bias", self._gathered(bias.data, lambda row: row[:, None], 1)[..., 0].to(self.dtype))
        if self.stored.read_codes:
            self._hold_packed(self._pack())
        elif self.interleaved:
            note_rearranged(self.layer, "experts")
            for expert in range(self.count):
                matrix = self.given(self.stored.weight).data[expert]
                matrix.copy_(torch.cat((matrix[::2], matrix[1::2])))
        elif self.stored.scale and self.name == "w13":
            self._spread_scales(self.given(self.stored.scale).data)

    def _spread_scales(self, scale: Tensor) -> None:
        """Gate and up each keep their own scale. Scales in blocks have the faster kernels."""
        if scale.shape == (self.count, 2):
            rows, columns = (self.n, 1) if self.n % (2 * _BLOCK) else (self.n // _BLOCK, -(-self.k // _BLOCK))
            self._hold("scale", scale.repeat_interleave(rows // 2, 1)[..., None].repeat(1, 1, columns))

    def _gathered(self, source: Tensor, read: Callable[[Tensor], Tensor], columns: int) -> Tensor:
        """Without the engine's padding, and with gate before up. One expert at a time, to bound the scratch memory."""
        out = None
        for expert in range(self.count):
            rows = read(source[expert])[:, :columns]
            if out is None:
                out = rows.new_empty(self.count, self.n, columns)
            if self.name == "w2":
                out[expert] = rows[: self.n]
            else:
                halves = rows.unflatten(0, (-1, 2)).transpose(0, 1) if self.interleaved else rows.unflatten(0, (2, -1))
                out[expert].unflatten(0, (2, -1)).copy_(halves[:, : self.n // 2])
        assert out is not None
        return out

    def _pack(self) -> PackedWeight:
        stored, groups = self.stored, self.k // self._group
        assert stored.read_codes
        codes = self._gathered(self.given(stored.weight).data, stored.read_codes, self.k)
        scales = self._gathered(self._by_row(self.given(stored.scale).data), lambda rows: rows, groups)
        if stored.kind == "FP4":
            return pack_fp4(codes, scales, dtype=self.dtype)
        zeros = self.given(stored.zeros)
        read = stored.read_zeros
        zeros = None if zeros is None or read is None else self._gathered(zeros.data, read, groups)
        return pack_int4(codes, scales.to(self.dtype), zeros)

    def _hold_packed(self, packed: PackedWeight) -> None:
        first = self._held("data") is None
        # Cut from a larger block of the scratch memory, the weight would keep all of that from the KV cache.
        torch.cuda.empty_cache()
        self._hold("data", packed.data)
        self._hold("extra", packed.extra)
        self.note_layout(packed)
        if first:
            parts = self.stored.weight, self.stored.scale, self.stored.zeros
            move_into(self._held("data"), [given for part in parts if (given := self.given(part)) is not None])

    def note_layout(self, packed: PackedWeight) -> None:
        setattr(self.layer, f"ready_{self.name}_layout", packed.layout)

    def hold_behind_weight(self, packed: PackedWeight) -> None:
        """As plain attributes, which the engines do not see. They reach the values through the parameter."""
        setattr(self.layer, f"ready_{self.name}_data", packed.data)
        setattr(self.layer, f"ready_{self.name}_extra", packed.extra)
        self.note_layout(packed)

    def _hold(self, part: str, values: Tensor) -> None:
        """As a parameter, which the engines put to sleep. A reload keeps its address, which graphs hold."""
        note_rearranged(self.layer, "experts")
        if (held := self._held(part)) is None:
            setattr(self.layer, f"ready_{self.name}_{part}", nn.Parameter(values.clone(), requires_grad=False))
        else:
            held.data.copy_(values)

    def _held(self, part: str) -> Any:
        return getattr(self.layer, f"ready_{self.name}_{part}", None)

    @property
    def is_packed(self) -> bool:
        return self._held("layout") is not None

    def operands(self) -> tuple[Tensor | PackedWeight, Tensor | None, Tensor | None]:
        """The weight, scale and bias. Ask at each call, since reloading replaces a layer's tensors."""
        if (bias := self._held("bias")) is None:
            bias = self.given(self.bias_name)
        if (layout := self._held("layout")) is not None:
            return PackedWeight(self._held("data"), self._held("extra"), layout, self.count), None, bias
        scale = self._held("scale") if self.stored.scale else None
        return self.given(self.stored.weight), self.given(self.stored.scale) if scale is None else scale, bias
