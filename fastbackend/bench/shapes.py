"""The weight shapes of a model's linear layers, fused and sharded as vLLM does it."""

import math
import re
from collections import Counter
from pathlib import Path
from typing import NamedTuple

from fastbackend.bench.layout import Qkv, Weight, read_config, read_headers
from fastbackend.bench.models import resolve_model

LM_HEAD = "lm_head"
_VOCABULARY_PADDING = 64
_LARGEST_HEAD = 256


class Shape(NamedTuple):
    n: int  # rows of the weight: for a gated one, those of gate and up together
    k: int
    gated: bool = False
    weights: str = "bf16"  # one of FORMATS

    @classmethod
    def parse(cls, text: str) -> "Shape":
        if not (match := re.fullmatch(r"([1-9]\d*)x([1-9]\d*)(:gated)?", text)):
            raise ValueError(f"shape {text!r} must be NxK or NxK:gated, with N and K at least 1")
        shape = cls(int(match[1]), int(match[2]), bool(match[3]))
        if max(shape.n, shape.k) > 1 << 30:
            raise ValueError(f"shape {text!r} must have N and K of at most 2^30")
        if shape.gated and shape.n % 2:
            raise ValueError(f"shape {text!r} must have an even N, which counts the rows of both gate and up")
        return shape

    def __str__(self) -> str:
        return (
            f"{self.n}x{self.k}{':gated' if self.gated else ''}{f' {self.weights}' if self.weights != 'bf16' else ''}"
        )

    @property
    def fp8(self) -> bool:
        return self.weights in ("fp8", "fp8-block")

    @property
    def four_bits(self) -> bool:
        return self.weights in ("int4", "int4-zeros", "fp4")

    @property
    def narrow(self) -> bool:
        """Whether the ops take the weight as a `PackedWeight`."""
        return self.four_bits or self.weights == "packed"

    @property
    def outputs(self) -> int:
        return self.n // 2 if self.gated else self.n


def model_files(model: str) -> list[Path]:
    """The model's config, or else its safetensors files."""
    path = Path(model).expanduser()
    if path.is_file():
        return [path]
    if not (path / "config.json").is_file() and (parts := sorted(path.glob("*.safetensors"))):
        return parts
    folder = resolve_model(model).folder
    if folder is None:
        raise ValueError(f"MODEL: {model!r} is not on disk. For a model on the Hub, download and name its config.json")
    return [folder / "config.json"]


def layer_shapes(model: str, tp: int = 1) -> dict[str, Shape]:
    """The weights of one of `tp` ranks. `model` is a shipped name, a folder, a config or a safetensors file.

    A second shape under one name, as where layers differ in their heads, gets a number: `qkv`, `qkv_2`.
    """
    paths = model_files(model)
    layout = read_headers(paths) if paths[0].suffix == ".safetensors" else read_config(paths[0])

    def shard(what: str, count: int) -> int:
        if count % tp:
            raise ValueError(f"--tp {tp} must divide {what} of {model} ({count})")
        return count // tp

    def attention(qkv: Qkv) -> Shape:
        if qkv.heads is None or qkv.head_size is None:
            if tp > 1 and qkv.key < tp * _LARGEST_HEAD:
                raise ValueError(
                    f"--tp {tp} may replicate the KV heads of {model}, which only its config.json can tell"
                )
            return Shape(shard("the query width", qkv.query) + 2 * shard("the key width", qkv.key), qkv.k)
        query, kv_heads = qkv.query // qkv.heads * shard("the attention heads", qkv.heads), qkv.key // qkv.head_size
        return Shape(query + 2 * qkv.head_size * (1 if tp % kv_heads == 0 else shard("the KV heads", kv_heads)), qkv.k)

    def other(weight: Weight) -> Shape:
        name, n, k = weight
        if name == "gate_up":
            return Shape(2 * shard("the intermediate size", n // 2), k)
        if weight.sharded_side == "k":
            return Shape(n, shard(f"the input size of {name}", k))
        return Shape(shard(f"the output size of {name}", n) if weight.sharded_side else n, k)

    found = [("qkv", attention(w)) if isinstance(w, Qkv) else (w.name, other(w)) for w in layout.weights]
    vocabulary = math.ceil(layout.vocabulary / _VOCABULARY_PADDING) * _VOCABULARY_PADDING
    found.append((LM_HEAD, Shape(shard("the padded vocabulary", vocabulary), layout.hidden)))
    found += [("gate_up_fused", shape._replace(gated=True)) for name, shape in found if name == "gate_up"]
    shapes, counts = {}, Counter[str]()
    for name, shape in dict.fromkeys(found):
        counts[name] += 1
        shapes[name if counts[name] == 1 else f"{name}_{counts[name]}"] = shape
    return shapes
