"""Random layers of experts in every format, with results worked out apart from the package's reference."""

from dataclasses import replace

import torch
import torch.nn.functional as F

import fastbackend
from fastbackend.ops.experts import op_arguments, operands_of, run_experts
from fastbackend.ops.experts_config import ExpertsConfig, tiles

from .compare import Expected
from .memory import E4M3, padded_copy
from .narrow import Format, in_both_dtypes, random_weight

PLAIN = in_both_dtypes(["bf16"], ["plain"])
FP8 = [*in_both_dtypes(["fp8"], ["block"]), Format("fp8", "row"), Format("fp8", "tensor")]
PACKED = [
    Format("packed", "small"),
    Format("int4", 128),
    Format("int4", 32, torch.float16),
    Format("int4-zeros", 64),
    Format("fp4", 32),
    Format("fp4", 16, torch.float16),
]
FORMATS = PLAIN + FP8 + PACKED

GATES = {
    "silu": lambda gate, up: F.silu(gate) * up,
    "gelu_tanh": lambda gate, up: F.gelu(gate, approximate="tanh") * up,
    "swigluoai": lambda gate, up: (up.clamp(-7, 7) + 1) * gate.clamp(max=7) * (1.702 * gate.clamp(max=7)).sigmoid(),
}


def random_stack(device, count, n, k, form):
    """The weight, its scales, and its fp64 matrices."""
    values = torch.randn(count, n, k, device=device)
    if form.weights == "bf16":
        weight = padded_copy((values * k**-0.5).to(form.dtype))
        return weight, None, weight.double()
    if form.weights == "packed":
        values[torch.rand_like(values) < 1e-3] *= 2.0**-30
        exact = ((values + values.sign() * (values.abs() > 2**-20) / 16) * k**-0.5).bfloat16()
        weight = fastbackend.pack_weight(exact)
        assert not weight.is_plain
        return weight, None, exact.double()
    if form.weights != "fp8":
        weight, exact = random_weight(device, count * n, k, form)
        return replace(weight, experts=count), None, exact.view(count, n, k)
    shape = {"tensor": (), "row": (n, 1), "block": (-(-n // 128), -(-k // 128))}[form.detail]
    scale = (0.25 + 1.5 * torch.rand(count, *shape, device=device)) * k**-0.5
    spread = scale.view(count, 1, 1) if form.detail == "tensor" else scale
    if form.detail == "block":
        spread = scale.repeat_interleave(128, 1).repeat_interleave(128, 2)[:, :n, :k]
    weight = padded_copy(values.to(E4M3), 16)
    return weight, scale, weight.double() * spread


def _through_e4m3(rows):
    blocks = F.pad(rows.float(), (0, -rows.shape[1] % 128)).unflatten(1, (-1, 128))
    scales = blocks.abs().amax(2, keepdim=True).clamp(min=2**-9) / 448
    return ((blocks / scales).to(E4M3).double() * scales).flatten(1)[:, : rows.shape[1]]


def random_ids(device, tokens, count, k, skew=0.0):
    """With a `skew`, the first experts get more than their share."""
    logits = torch.randn(tokens, count, device=device) - skew * torch.arange(count, device=device)
    return logits.topk(k).indices.int()


class Mixture:
    """A layer. H and I go up to the next that the format takes."""

    def __init__(self, device, form, count=6, hidden=320, inner=160, activation="silu", biased=False):
        multiple = {"bf16": 8, "fp8": 16}.get(form.weights) or form.k_multiple
        self.hidden, self.inner = hidden + -hidden % multiple, inner + -inner % multiple
        self.device, self.form, self.count, self.activation = device, form, count, activation
        self.w13, w13_scale, self.up = random_stack(device, count, 2 * self.inner, self.hidden, form)
        self.w2, w2_scale, self.down = random_stack(device, count, self.hidden, self.inner, form)
        self.options = {"activation": activation, "w13_scale": w13_scale, "w2_scale": w2_scale}
        for name, n in ("w13_bias", 2 * self.inner), ("w2_bias", self.hidden):
            self.options[name] = padded_copy(torch.randn(count, n, device=device).to(form.dtype)) if biased else None

    def inputs(self, tokens, k=2, skew=0.0):
        """x, weights and ids. x is large enough for the limits of swigluoai to matter."""
        x = padded_copy(3 * torch.randn(tokens, self.hidden, device=self.device).to(self.form.dtype))
        weights = 0.25 + torch.rand(tokens, k, device=self.device)
        return x, weights, random_ids(self.device, tokens, self.count, k, skew)

    def run(self, x, weights, ids, config=None, out=None, **options):
        if config is None:
            return fastbackend.experts(x, self.w13, self.w2, weights, ids, out=out, **self.options | options)
        return run_experts(*op_arguments(x, self.w13, self.w2, weights, ids, **self.options | options), out, config)

    def configs(self, ctas=5):
        """Between them they run each kernel as both products, on a whole SM and on half of one."""
        _, _, _, up_scale, _, _, _, down_scale, *_, layer = op_arguments(
            *self.inputs(1)[:1], self.w13, self.w2, None, None, **self.options
        )
        up = tiles(operands_of(layer[0], 2 * self.inner, self.hidden, getattr(up_scale, "shape", None)))
        down = tiles(operands_of(layer[2], self.hidden, self.inner, getattr(down_scale, "shape", None)))
        return [
            ExpertsConfig(first.tokens, first.rows, ctas, half, second.rows, ctas, half)
            for first in up
            for second in down
            for half in {False, first.fits_twice and second.fits_twice}
            if first.tokens == second.tokens
        ]

    def expected(self, x, weights, ids, weight_input=False):
        """Every expert on every token, and then a mask."""
        as_operand = _through_e4m3 if self.form.weights == "fp8" else torch.Tensor.double
        total = torch.zeros_like(x, dtype=torch.float64)
        rows, (up_bias, down_bias) = as_operand(x), (self.options[name] for name in ("w13_bias", "w2_bias"))
        for expert in range(self.count):
            for slot in range(ids.shape[1]) if weight_input else [slice(None)]:
                chosen = (ids == expert)[:, slot].view(len(x), -1)
                share = (chosen * weights[:, slot].view(len(x), -1)).sum(1, keepdim=True).double()
                sums = (rows * share if weight_input else rows) @ self.up[expert].T
                inner = GATES[self.activation](*(sums + (0 if up_bias is None else up_bias[expert])).chunk(2, 1))
                output = as_operand(inner.to(x.dtype)) @ self.down[expert].T
                total += (output + (0 if down_bias is None else down_bias[expert])) * (
                    chosen if weight_input else share
                )
        return total

    def check(self, got, exact, label="out", room=1):
        """An e4m3 value that rounds the other way is 1/8 off, so single elements get more room than their mean."""
        __tracebackhide__ = True
        eps = torch.finfo(self.form.dtype).eps
        each, mean = (0.25, 0.012) if self.form.weights == "fp8" else (4 * eps, eps)
        expected = Expected(exact, exact.to(self.form.dtype))
        expected.bound = room * each * (exact.abs() + exact.square().mean(1, keepdim=True).sqrt())
        expected.check(got, label)
        assert (got - exact).norm() <= room * mean * exact.norm(), label
