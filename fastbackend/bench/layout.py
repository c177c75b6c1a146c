"""The linear layers of a model before they are sharded, fused as the engines fuse them."""

import json
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from torch import nn

_MOST_LAYERS = 4096
_LLAMA_SIZES = ("hidden_size", "num_attention_heads", "intermediate_size", "vocab_size")

# By their names in Transformers: the layers that the engines run as one, and those whose input they shard.
_FUSED = {
    "gate_up": ("gate_proj", "up_proj"),
    "in_qkvz": ("in_proj_qkv", "in_proj_z"),
    "in_ba": ("in_proj_b", "in_proj_a"),
    "qkv_a": ("q_a_proj", "kv_a_proj_with_mqa"),
}
_BY_INPUT = ("o", "down", "out", "dense", "fc2")
_BY_OUTPUT = ("gate_up", "up", "fc1", "in", "in_qkvz", "in_ba", "q", "q_b", "kv_b")


class Qkv(NamedTuple):
    query: int  # with the output gates, if there are any
    key: int
    k: int
    heads: int | None  # of the queries; headers do not tell
    head_size: int | None


class Weight(NamedTuple):
    name: str
    n: int
    k: int

    @property
    def sharded_side(self) -> str | None:
        return "k" if self.name in _BY_INPUT else "n" if self.name in _BY_OUTPUT else None


class Layout(NamedTuple):
    hidden: int
    vocabulary: int
    weights: list[Qkv | Weight]  # each once

    @property
    def head_size(self) -> int | None:
        """The largest, or None for a model without plain attention layers."""
        return max(
            (found.head_size for found in self.weights if isinstance(found, Qkv) and found.head_size), default=None
        )


def read_config(path: Path) -> Layout:
    """Of the language model that Transformers builds from this file, on the meta device."""
    try:
        settings = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is not JSON: {error}") from error
    if not isinstance(settings, dict) or not isinstance(settings.get("text_config", settings), dict):
        raise ValueError(f"{path} must hold a JSON object")
    model = _build(path, settings)
    lists = [module for module in model.modules() if isinstance(module, nn.ModuleList)]
    if not lists or not hasattr(model.config, "vocab_size"):
        raise ValueError(f"{path}: {type(model).__name__} is not a language model")
    stack = max(lists, key=_parameters)
    # Routed experts are not linear layers to the engines.
    blocks = (module for name, module in stack.named_modules() if "experts" not in name.split("."))
    weights = dict.fromkeys(weight for block in blocks for weight in _weights_of(block))
    return Layout(model.config.hidden_size, model.config.vocab_size, list(weights))


def _parameters(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())


def _build(path: Path, settings: dict[str, Any]) -> Any:
    from transformers import CONFIG_MAPPING, AutoModel  # It takes seconds, which the other commands are spared.

    kind, text = settings.get("model_type"), settings.get("text_config", settings)
    known = isinstance(kind, str) and kind in CONFIG_MAPPING
    for name in (*_LLAMA_SIZES, "num_hidden_layers", "num_key_value_heads", "head_dim"):
        value, needed = text.get(name), not known and name in _LLAMA_SIZES
        if (needed or not isinstance(value, (list, type(None)))) and (type(value) is not int or value < 1):
            raise ValueError(f"{path}: {name} must be a whole number of at least 1, got {value!r}")
    if isinstance(layers := text.get("num_hidden_layers"), int) and layers > _MOST_LAYERS:
        raise ValueError(f"{path}: num_hidden_layers must be at most {_MOST_LAYERS}, got {layers}")
    if not known:
        if kind is not None:
            warnings.warn(f"Transformers has no model of type {kind!r}, so {path} is read as a Llama", stacklevel=2)
        sizes = (*_LLAMA_SIZES, "head_dim")
        # Mistral is Llama without the rule that the heads divide the hidden size.
        kind, settings = "mistral", {name: text.get(name) for name in sizes} | {"num_hidden_layers": 1}
        settings["num_key_value_heads"] = text.get("num_key_value_heads") or text["num_attention_heads"]
    try:
        with torch.device("meta"):
            config = CONFIG_MAPPING[kind].from_dict(settings).get_text_config()
            return AutoModel.from_config(config, attn_implementation="eager", trust_remote_code=False)
    except Exception as error:  # Its checks raise many kinds.
        raise ValueError(f"{path}: Transformers cannot build this model: {' '.join(str(error).split())}") from error


def _weights_of(block: Any) -> Iterator[Qkv | Weight]:
    """Of the linear layers that are direct children of `block`."""
    sizes = {name: child.weight.shape for name, child in block.named_children() if isinstance(child, nn.Linear)}
    out = next((sizes[name][1] for name in ("o_proj", "dense", "out_proj") if name in sizes), None)
    if (head_size := getattr(block, "head_dim", None)) and out:
        if "qkv_proj" in sizes:
            both, k = sizes.pop("qkv_proj")
            yield Qkv(out, (both - out) // 2, k, out // head_size, head_size)
        elif "q_proj" in sizes and "kv_b_proj" not in sizes:
            query, k = sizes.pop("q_proj")
            # A layer without keys reads another's cache. The engines give it that layer's whole projection.
            if key := sizes.pop("k_proj", None):
                sizes.pop("v_proj", None)
                yield Qkv(query, key[0], k, out // head_size, head_size)
    for name, parts in _FUSED.items():
        if all(part in sizes for part in parts):
            rows, columns = zip(*(sizes.pop(part) for part in parts), strict=True)
            yield Weight(name, sum(rows), columns[0])
    yield from (Weight(name.replace("_proj", ""), *size) for name, size in sizes.items())


def read_headers(paths: list[Path]) -> Layout:
    """Of a Llama-style checkpoint that came without its config."""
    shapes: dict[str, list[int]] = {}
    for path in paths:
        try:
            with safe_open(path, "pt") as file:
                shapes |= {name: file.get_slice(name).get_shape() for name in file.keys()}  # noqa: SIM118
        except SafetensorError as error:
            raise ValueError(f"{path} is not a safetensors file: {error}") from error
    shapes = {name: shape for name, shape in shapes.items() if len(shape) == 2 and "experts" not in name.split(".")}

    def matrix(layer: str, default: tuple[int, ...] | None = None) -> tuple[int, ...]:
        found = {tuple(shape) for name, shape in shapes.items() if name.endswith(f"{layer}.weight")}
        if not found and default:
            return default
        if len(found) != 1:
            raise ValueError(f"{paths[0]}: the checkpoint must have one shape of {layer}.weight, got {sorted(found)}")
        return found.pop()

    query, hidden = matrix("q_proj")
    qkv, width = Qkv(query, matrix("k_proj")[0], hidden, None, None), matrix("gate_proj")[0]
    out = Weight("o", *matrix("o_proj", (hidden, query)))
    mlp = Weight("gate_up", 2 * width, hidden), Weight("down", hidden, width)
    return Layout(hidden, matrix("embed_tokens")[0], [qkv, out, *mlp])
