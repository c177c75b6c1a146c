"""Draws the cases of a sweep. The first cases of a seed do not depend on how many follow."""

from collections.abc import Callable, Iterator
from itertools import islice
from random import Random
from typing import NamedTuple

from fastbackend.bench.batch import AttentionCase
from fastbackend.bench.cache_writes import CacheCase
from fastbackend.bench.experts_inputs import ExpertsCase
from fastbackend.bench.gemm_case import GemmCase, Variant
from fastbackend.bench.gemm_draws import random_tokens, random_variant
from fastbackend.bench.norms import SCALINGS, NormCase
from fastbackend.bench.shapes import Shape
from fastbackend.bench.sweep import steps
from fastbackend.bench.sweep.models import DECODERS, ENCODERS, Decoder
from fastbackend.ops.gemm_config import FORMATS

Work = GemmCase | ExpertsCase | AttentionCase | NormCase | CacheCase

MOST_CASES = 100_000
# Packing a weight takes longer than timing it, so each is timed at several sizes.
_SIZES_OF_A_WEIGHT, _SIZES_OF_EXPERTS = 3, 4
_MOST_SAMPLED = 256  # rows of the LM head: one for each request
_MOST_CACHE_ELEMENTS, _MOST_ATTENTION_FLOPS = 1 << 30, 2e12
_PLAIN = ["bf16", "bf16", "packed"]


class Case(NamedTuple):
    number: int
    family: str
    model: str
    tp: int
    kind: str  # its row in the report
    work: Work

    def __str__(self) -> str:
        return f"#{self.number} {self.model} TP{self.tp}: {self.work}"


Drawn = list[tuple[str, Work]]  # empty if the model has no such layer


def _sizes(rng: Random, count: int, most: int = steps.MOST_TOKENS) -> list[int]:
    sizes: set[int] = set()
    while len(sizes) < count:
        if (tokens := random_tokens(rng)) <= most:
            sizes.add(tokens)
    return sorted(sizes)


def _storable(shape: Shape, variant: Variant) -> bool:
    """The engines refuse to cut a block or group of scales between ranks."""
    if shape.weights == "fp8-block":
        return shape.outputs % 128 == shape.k % 128 == 0
    return not shape.four_bits or shape.k % 32 == shape.k % variant.group_of(shape) == 0


def _gemm(rng: Random, model: Decoder, tp: int) -> Drawn:
    if rng.random() < 0.06:
        shape = model.lm_head(tp)._replace(weights=rng.choice(_PLAIN))
        return [
            (f"LM head, {shape.weights}", GemmCase(m, shape)) for m in _sizes(rng, _SIZES_OF_A_WEIGHT, _MOST_SAMPLED)
        ]
    name, shape = rng.choice(list(model.linear_layers(tp).items()))
    shape = shape._replace(weights=rng.choice(["bf16", *FORMATS]))
    # A normal matrix has as many escapes as trained weights do.
    variant = random_variant(rng, shape, Variant())._replace(escapes=0, bias=name == "qkv" and model.qkv_bias)
    if not _storable(shape, variant):
        return []
    return [(f"linear, {shape.weights}", GemmCase(m, shape, variant)) for m in _sizes(rng, _SIZES_OF_A_WEIGHT)]


def _experts(rng: Random, model: Decoder, tp: int) -> Drawn:
    shape, weights = model.experts_layer(tp), rng.choice(list(FORMATS))
    if shape is None or (weights == "fp8-block" and (shape.hidden % 128 or shape.inner % 128)):
        return []
    cases = (ExpertsCase(shape, m, weights, rng.choice([0, 0.5, 1])) for m in _sizes(rng, _SIZES_OF_EXPERTS))
    return [(f"experts, {weights}", case) for case in cases]


def _attention_case(kind: str, name: str, heads: tuple[int, int, int]) -> Drawn:
    case = AttentionCase.parse(f"{name}@{'/'.join(map(str, heads))}")
    cached = sum(case.keys) - sum(keys * (len(requests) - 1) for keys, requests in case.prefixes)
    fits = 2 * cached * case.kv_heads * case.head_size <= _MOST_CACHE_ELEMENTS and case.flops <= _MOST_ATTENTION_FLOPS
    return [(f"attention, {kind.replace('_', '-')}", case)] if fits else []


def _sharpness(rng: Random) -> str:
    return rng.choice(["", "", "@q3", "@q6", "@q6", "@q30"])


def _attention(rng: Random, model: Decoder, tp: int) -> Drawn:
    [step] = rng.choices(list(steps.SHARES), list(steps.SHARES.values()))
    mask, cache = rng.choice(model.masks), rng.choice(["", "", "@fp8"])
    # Neither of these two has a peer under every option.
    if step is steps.tree and any(option in mask for option in ("window", "chunk", "sinks")):
        return []
    if model.image and step in (steps.prefill, steps.follow_up, steps.mixed) and rng.random() < 0.7:
        mask, cache = f"{mask}@ranges{model.image}", ""
    options = mask + _sharpness(rng) + cache + rng.choice(["", "@page64", "@page64"])
    return _attention_case(step.__name__, step(rng) + options, model.heads_of(tp))


def _norm(rng: Random, model: Decoder, tp: int) -> Drawn:
    normalizes = rng.random() < 0.7
    scaling = rng.choice([None, None, *SCALINGS] if normalizes else SCALINGS)
    width = model.hidden if normalizes else rng.choice(list(model.linear_layers(tp).values())).k
    adds = normalizes and (scaling is not None or rng.random() < 0.7)
    case = NormCase(random_tokens(rng), width, normalizes, adds, scaling)
    return [] if scaling == "block" and width % 128 else [(case.op, case)]


def _cache(rng: Random, model: Decoder, tp: int) -> Drawn:
    rotates = rng.random() < 0.7
    case = CacheCase(random_tokens(rng), *model.heads_of(tp), rng.random() < 0.3, rotates, rotates and model.qk_norm)
    return [(case.op, case)]


# How each family is drawn, and about what percentage of the cases it has.
FAMILIES: dict[str, tuple[Callable[[Random, Decoder, int], Drawn], float]] = {
    "gemm": (_gemm, 48 / _SIZES_OF_A_WEIGHT),
    "attention": (_attention, 36),
    "experts": (_experts, 8 / _SIZES_OF_EXPERTS),
    "norm": (_norm, 5),
    "cache": (_cache, 3),
}
_ENCODER_SHARE = 0.08  # of attention


def _layer(rng: Random, family: str) -> tuple[str, int, Drawn]:
    if family == "attention" and rng.random() < _ENCODER_SHARE:
        name, (heads, size, lengths, masks) = rng.choice(list(ENCODERS.items()))
        batch = steps.sequences(rng, *lengths) + rng.choice(masks) + _sharpness(rng)
        return name, 1, _attention_case("encoder", batch, (heads, heads, size))
    name, model = rng.choice(list(DECODERS.items()))
    tp = rng.choice(model.ranks())
    return name, tp, FAMILIES[family][0](rng, model, tp)


def _endless(rng: Random) -> Iterator[tuple[str, str, int, str, Work]]:
    while True:
        [family] = rng.choices(list(FAMILIES), [share for _, share in FAMILIES.values()])
        drawn: Drawn = []
        while not drawn:
            model, tp, drawn = _layer(rng, family)
        yield from ((family, model, tp, kind, work) for kind, work in drawn)


def draw_cases(count: int, seed: int) -> list[Case]:
    return [Case(number, *fields) for number, fields in enumerate(islice(_endless(Random(seed)), count), 1)]
