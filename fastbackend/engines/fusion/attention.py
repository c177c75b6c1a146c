"""An attention module as four launches: QKV, the norms and RoPE with the cache write, attention, and O."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from types import MethodType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fastbackend import Quantized, rope_write_kv
from fastbackend.engines.fusion.engine import Engine, Heads, Projection, Rope
from fastbackend.engines.fusion.norm import Norm, shaped
from fastbackend.engines.fusion.probe import (
    POSITIONS,
    TOKENS,
    Probe,
    Step,
    Unfit,
    is_altered,
    is_inert,
    parameters_of,
    same,
    tensors_in,
)
from fastbackend.ops.reference import SCALE_BLOCK

_UNKNOWN = "q, k and v get more than RMSNorm and RoPE"
# What Transformers' attention modules are given when an engine keeps the cache and the mask.
UNUSED = dict.fromkeys(("attention_mask", "cache", "past_key_values", "cache_position")) | {"use_cache": False}


class Output(NamedTuple):
    """Where `paged_attention` writes. A piecewise graph reads it at a fixed address, so it is allocated before."""

    values: Tensor  # [tokens, heads, D], in e4m3 if it has either kind of scale
    scale: Tensor | None
    block_scales: Tensor | None  # [blocks, tokens], which is what `out_block` takes, transposed

    def result(self) -> Tensor | Quantized:
        rows = self.values.view(self.values.shape[0], -1)
        scale = self.scale if self.block_scales is None else self.block_scales.t()
        return rows if scale is None else Quantized(rows, scale)


@dataclass(frozen=True)
class Attention:
    module: Any
    engine: Engine
    core: Any  # the child that takes q, k and v
    heads: Heads
    first: Projection
    out: Projection
    rope: Rope | None  # None if the model makes one table for all layers, and passes it as `position_embeddings`
    q_norm: Norm | None = None
    k_norm: Norm | None = None
    v_norm: Norm | None = None
    gated: bool = False  # whether each head of q is followed by a gate, whose sigmoid scales the head's output
    parameters: tuple[str, ...] = ()  # of the stock `forward`
    out_options: tuple[str, ...] = ()  # those that it hands on to `out`
    returns_pair: bool = False

    def objection(self, rotary_size: int) -> str | None:
        if rotary_size % 16 or self.heads.size % 16:
            return "RoPE does not pair the halves of a multiple of 16 channels"
        q, k, v = self.q_norm, self.k_norm, self.v_norm
        if q or k or v:
            alike = q and k and q.shares_launch_with(k) and not (v and (v.has_weight or v.offset or v.eps != q.eps))
            if not alike or any(norm.objection(self.engine.dtype) for norm in (q, k) if norm):
                return "the norms of q, k and v differ"
        if self.gated and self.out.quantizes and not self.engine.compiled:
            return "the engine fuses the output gate with its rounding to FP8"
        return None

    def split(self, qkv: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Views [tokens, heads, size] of the projection's output."""
        query, kv, size = self.heads
        query *= 2 if self.gated else 1
        q, k, v = qkv.view(-1, query + 2 * kv, size).split_with_sizes((query, kv, kv), dim=1)
        return q[:, ::2] if self.gated else q, k, v

    def gates(self, qkv: Tensor) -> Tensor:
        return qkv.view(qkv.shape[0], -1, self.heads.size)[:, 1 : 2 * self.heads.query : 2]

    def write(
        self, q: Tensor, k: Tensor, v: Tensor, positions: Tensor, table: Tensor, *cache: Any, **options: Any
    ) -> None:
        """`rope_write_kv` with this module's norms. `cache` is the keys, the values and the slots."""
        if self.q_norm and self.k_norm:
            options.update(q_weight=self.q_norm.module.weight, k_weight=self.k_norm.module.weight)
            options.update(normalize_v=self.v_norm is not None, eps=self.q_norm.eps, weight_offset=self.q_norm.offset)
        if positions.dim() == 2:
            if self.rope and self.rope.position_rows is not None:
                options.update(position_rows=self.rope.position_rows)
            else:
                positions = positions[0]
        rope_write_kv(q, k, v, positions, table, *cache, **options)

    def new_output(self, qkv: Tensor) -> Output:
        """Rounded for the O projection, unless its scales depend on a whole row or a gate comes first."""
        tokens, (heads, _, size) = qkv.shape[0], self.heads
        scale, blocks = None, None
        if self.out.takes_e4m3 and not self.gated:
            reader = self.out.operands()
            scale = reader.input_scale
            if reader.block and size % SCALE_BLOCK == 0:
                blocks = qkv.new_empty((heads * size // SCALE_BLOCK, tokens), dtype=torch.float32)
        dtype = None if scale is None and blocks is None else torch.float8_e4m3fn
        return Output(qkv.new_empty((tokens, heads, size), dtype=dtype), scale, blocks)

    def install(self) -> None:
        self.engine.adopt(self)
        self.module.fastbackend = self
        self.module.forward = MethodType(_forward, self.module)


def core_of(module: nn.Module, engine: Engine) -> nn.Module | None:
    return next((child for child in module.children() if engine.heads(child)), None)


def match_attention(module: nn.Module, core: nn.Module, engine: Engine, shared_size: int | None) -> Attention:
    """`shared_size` is the width of the cosines that the model passes in, if their two halves are known to be equal."""
    if objection := engine.attention_objection(core):
        raise Unfit(objection)
    if any(is_altered(child) for child in module.children() if not engine.projection(child)):
        raise Unfit("a part of the attention module has a hook")
    trial = _Trial(module, core, engine, shared_size)
    with trial.probe.session(_UNKNOWN):
        attention = trial.run()
    if objection := attention.objection(trial.size):
        raise Unfit(objection)
    return attention


class _Trial:
    """Runs the stock module, reads a description off the calls that it made, and checks the values against that."""

    def __init__(self, module: nn.Module, core: nn.Module, engine: Engine, shared_size: int | None) -> None:
        self.module, self.core, self.engine, self.probe = module, core, engine, Probe(engine)
        children = list(module.children())
        self.projections = {child: found for child in children if (found := engine.projection(child))}
        self.norms = {child: norm for child in children if (norm := engine.norm(child))}
        # A module that is given cosines may also own a RoPE, for another platform.
        self.rope = None if shared_size else next(filter(None, map(engine.rope, children)), None)
        heads, size = engine.heads(core), self.rope.size if self.rope else shared_size
        if heads is None or size is None:
            raise Unfit("RoPE is absent or of another kind")
        self.heads, self.size = heads, size

    def run(self) -> Attention:
        probe, parameters = self.probe, tuple(parameters_of(self.module))
        self.positions = torch.tensor(POSITIONS)
        self.cos, self.sin = (probe.random(TOKENS, 1, self.size // 2).repeat(1, 1, 2) for _ in range(2))
        self.gains = {child: probe.random(norm.size) for child, norm in self.norms.items()}
        batch = () if self.rope or "positions" in parameters else (1,)
        x = probe.tokens(8).view(*batch, TOKENS, -1)
        known = UNUSED | dict(self.engine.arguments) | dict(hidden_states=x.clone(), positions=self.positions)
        known.update(
            position_ids=self.positions if self.rope else self.positions[None], position_embeddings=self._embeddings()
        )
        options = {name: object() for name in parameters if name not in known}
        arguments = {name: known[name] for name in known if name in parameters or (batch and name == "position_ids")}
        probe.open(self.module, self._behaviour)
        result = probe.run(self.module.forward, **arguments, **options)

        first, out = (step for step in probe.steps if step.what in self.projections)
        attended = self._attended()
        qkv = next(tensors_in(first.result)).view(TOKENS, -1)
        attention = self._describe(first, out, qkv)
        q, k, v = attention.split(qkv)
        expected = (
            self._rotate(self._normalize(attention.q_norm, q)),
            self._rotate(self._normalize(attention.k_norm, k)),
            self._normalize(attention.v_norm, v),
        )
        gain = attention.gates(qkv).sigmoid().flatten(1) if attention.gated else 1
        [returned], [projected], [mixed] = tensors_in(result), first.args, out.args
        fits = (
            same(projected, x)
            and not first.kwargs
            and all(same(got, wanted) for got, wanted in zip(attended.args[:3], expected, strict=True))
            and self._asks_nothing_more(attended)
            and same(mixed, attended.result * gain)
            and out.kwargs == options
            and returned is next(tensors_in(out.result))
            and (_positions_name(parameters) if self.rope else "position_embeddings") in parameters
            and not (self.rope and "position_embeddings" in parameters and not probe.calls(self.rope.module))
            and not probe.mutated
        )
        if not fits:
            raise Unfit(_UNKNOWN)
        return replace(
            attention, parameters=parameters, out_options=tuple(options), returns_pair=isinstance(result, tuple)
        )

    def _attended(self) -> Step:
        """The call of the core. One that leaves RoPE to the core counts as if the module had done it."""
        [call] = self.probe.calls(self.core)
        others = {name: value for name, value in call.kwargs.items() if value is not self.positions}
        if others.keys() == call.kwargs.keys() or not (self.rope and self.engine.rotates_inside(self.core, self.rope)):
            return call
        return call._replace(args=(*map(self._rotate, call.args[:2]), *call.args[2:]), kwargs=others)

    def _embeddings(self) -> tuple[Tensor, Tensor]:
        return self.cos.transpose(0, 1), self.sin.transpose(0, 1)

    def _describe(self, first: Step, out: Step, qkv: Tensor) -> Attention:
        query, kv, size = self.heads
        projections = self.projections[first.what], self.projections[out.what]
        gated = qkv.shape[1] == 2 * (query + kv) * size
        bare = Attention(self.module, self.engine, self.core, self.heads, *projections, self.rope, gated=gated)
        calls = [step for step in self.probe.steps if step.what in self.norms]
        q, k, v = (next((self.norms[s.what] for s in calls if _holds(s.args[0], x)), None) for x in bare.split(qkv))
        return replace(bare, q_norm=q, k_norm=k, v_norm=v)

    def _asks_nothing_more(self, call: Step) -> bool:
        """Whether the core's other arguments are the engine's own, the module's known ones, or their defaults."""
        parameters = parameters_of(self.core)
        given = dict(zip(list(parameters)[3:], call.args[3:], strict=False)) | call.kwargs
        defaults = {name: parameter.default for name, parameter in parameters.items()} | dict(self.engine.arguments)
        own = self.engine.core_options(self.module)
        return own.keys() <= given.keys() and all(value is (defaults | own).get(name) for name, value in given.items())

    def _behaviour(self, child: nn.Module) -> Callable[..., Any] | None:
        if child in self.projections:
            return partial(self.probe.product, self.projections[child])
        if child in self.norms:
            return partial(self._normalize, self.norms[child])
        if child is self.core:
            return lambda *args, **kwargs: self.probe.tokens(self.heads.query * self.heads.size)
        if self.rope and child is self.rope.module:
            return self._rope
        return None if is_inert(child) else partial(_unknown, child)

    def _normalize(self, norm: Norm | None, x: Tensor) -> Tensor:
        if norm is None:
            return x
        if not x.shape[-1] == norm.size == self.heads.size:
            raise Unfit("q and k are not normalized head by head")
        return x * (x.square().mean(-1, keepdim=True) + norm.eps).rsqrt() * self.gains[norm.module]

    def _rope(self, positions: Tensor, *qk: Tensor, **options: Any) -> tuple[Tensor, ...]:
        if not torch.equal(positions, self.positions) or any(option is not None for option in options.values()):
            raise Unfit(_UNKNOWN)
        return tuple(self._rotate(x).view(x.shape) for x in qk)

    def _rotate(self, x: Tensor) -> Tensor:
        x = x.reshape(TOKENS, -1, self.heads.size)
        low, high = x[..., : self.size].chunk(2, dim=-1)
        turned = x[..., : self.size] * self.cos + torch.cat((-high, low), -1) * self.sin
        return torch.cat((turned, x[..., self.size :]), -1)


def _positions_name(parameters: tuple[str, ...]) -> str:
    return "positions" if "positions" in parameters else "position_ids"


def _holds(x: Tensor, values: Tensor) -> bool:
    """In any order, since some models put the heads first."""
    return torch.equal(x.flatten().sort().values, values.flatten().sort().values)


def _unknown(child: nn.Module, *args: Any, **kwargs: Any) -> None:
    raise Unfit(f"q, k or v goes through {type(child).__name__}")


def _forward(module: Any, *args: Any, **arguments: Any) -> Any:
    attention: Attention = module.fastbackend
    for name, value in zip(attention.parameters, args, strict=False):
        arguments[name] = value
    qkv = attention.first(arguments["hidden_states"])
    if attention.rope is None:
        table, positions = arguments["position_embeddings"]  # See `share_table`.
    else:
        table, positions = attention.rope.table(), arguments[_positions_name(attention.parameters)]
    rows = qkv if qkv.dim() == 2 else qkv.view(-1, qkv.shape[-1])
    out: Any = attention.engine.attend(attention, rows, positions, table, arguments)
    if attention.gated:
        gates = attention.gates(rows)
        # `out * gates.sigmoid()` in one launch, as the sigmoid is the derivative of softplus.
        out = torch.ops.aten.softplus_backward(out.view(gates.shape), gates, 1, 20).flatten(1)
    if qkv.dim() != 2:
        out = shaped(out, *qkv.shape[:-1], -1)
    options = {name: arguments[name] for name in attention.out_options if arguments.get(name) is not None}
    result = (attention.out if attention.gated else attention.out.after_kernel)(out, **options)
    return (result, None) if attention.returns_pair else result


def share_table(rotary: Any) -> None:
    """Make a model's rotary module return a table for `rope_write_kv`, and each token's row, for (cos, sin)."""
    rotary.forward = MethodType(_table_forward, rotary)


def _table_forward(module: Any, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
    cos, sin = type(module).forward(module, *args, **kwargs)
    size = cos.shape[-1]
    table = torch.cat((cos[..., : size // 2], sin[..., : size // 2]), -1).view(-1, size)
    return table, torch.arange(table.shape[0], device=table.device)
