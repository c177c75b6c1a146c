"""Random GEMM cases, from the layers of common models."""

from collections.abc import Sequence
from random import Random

from fastbackend.bench.gemm_case import WHOLE_ROW, GemmCase, Variant
from fastbackend.bench.quantized import MXFP4_GROUP, NVFP4_GROUP
from fastbackend.bench.shapes import Shape

# The hidden size, the rows of QKV, the K of the output projection, and the MLP's width.
_MODELS = [
    (1024, 4096, 2048, 3072), (1536, 2048, 1536, 8960), (2048, 3072, 2048, 8192), (2048, 4096, 2048, 6144),
    (2560, 6144, 4096, 9728), (3072, 5120, 3072, 8192), (3584, 4608, 3584, 18944), (3840, 8192, 4096, 15360),
    (4096, 6144, 4096, 12288), (4096, 6144, 4096, 14336), (5120, 6144, 4096, 32768), (5120, 7168, 5120, 17408),
    (5120, 10240, 8192, 25600), (5376, 8192, 4096, 21504), (7168, 2176, 16384, 18432), (8192, 10240, 8192, 28672),
]  # fmt: skip


def random_layer(rng: Random) -> Shape:
    """Of one of 1 to 8 ranks."""
    hidden, qkv, attended, mlp = rng.choice(_MODELS)
    tp = rng.choice([1, 1, 1, 2, 4, 8]) if hidden >= 4096 else 1
    layers = [Shape(qkv // tp, hidden), Shape(hidden, attended // tp), Shape(2 * mlp // tp, hidden, gated=True)]
    shape = rng.choice([*layers, Shape(hidden, mlp // tp)])
    # The engines refuse to cut a block of scales.
    return random_layer(rng) if shape.outputs % 128 or shape.k % 128 else shape


def random_tokens(rng: Random) -> int:
    """Up to 512, an engine pads its batch to the size of a CUDA graph."""
    m = int(2 ** rng.uniform(0, 13))
    return m if m > 512 else 1 << (m - 1).bit_length() if m < 8 else -(-m // 8) * 8


def random_variant(rng: Random, shape: Shape, fixed: Variant) -> Variant:
    sizes = [NVFP4_GROUP, MXFP4_GROUP] if shape.weights == "fp4" else [32, 64, 128, 128, 128, WHOLE_ROW]
    return Variant(
        fixed.group_size or (rng.choice([g for g in sizes if shape.k % g == 0] or sizes) if shape.four_bits else None),
        fixed.escapes or (rng.choice([0, 0, 0, 1e-3]) if shape.weights == "packed" else 0),
        fixed.fp16 or ((shape.four_bits or shape.weights == "bf16") and rng.random() < 0.25),
        not shape.gated and (fixed.bias or rng.random() < 0.25),
    )


def random_cases(
    count: int, seed: int, weights: str, fixed: Variant, shapes: Sequence[Shape], tokens: Sequence[int] | None
) -> list[GemmCase]:
    """What `fixed` sets holds for every case. `shapes` and `tokens`, unless empty, are the ones to draw from."""
    rng, cases = Random(seed), []
    for _ in range(count):
        shape = (rng.choice(shapes) if shapes else random_layer(rng))._replace(weights=weights)
        m = rng.choice(tokens) if tokens else random_tokens(rng)
        # A stream of its own, so that a seed gives the same shapes and sizes in every format.
        cases.append(GemmCase(m, shape, random_variant(Random(rng.random()), shape, fixed)))
    return sorted(cases, key=lambda case: case.m)
