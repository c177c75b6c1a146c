"""The format that a checkpoint stores its linear layers in, by its quantization config."""

import json
import warnings
from pathlib import Path
from typing import Any, NamedTuple

from fastbackend.bench.gemm_case import WHOLE_ROW
from fastbackend.bench.quantized import MXFP4_GROUP, NVFP4_GROUP
from fastbackend.bench.shapes import model_files


class Format(NamedTuple):
    weights: str  # one of FORMATS
    group_size: int | None = None


def _int4(symmetric: object, group_size: object) -> Format | None:
    if type(group_size) is not int or (group_size < 1 and group_size != WHOLE_ROW):
        return None
    return Format("int4" if symmetric else "int4-zeros", group_size)


def _of_scheme(scheme: Any) -> Format | None:
    """Of one of compressed-tensors' config groups."""
    match scheme:
        case {"weights": {"type": "float", "num_bits": 8} as weights, "input_activations": dict()}:
            return Format("fp8-block" if weights.get("strategy") == "block" else "fp8")
        case {"weights": {"type": "float", "num_bits": 4, "group_size": size}} if size in (NVFP4_GROUP, MXFP4_GROUP):
            return Format("fp4", size)
        case {"weights": {"num_bits": 4} as weights} if weights.get("type", "int") == "int":
            return _int4(weights.get("symmetric", True), weights.get("group_size") or WHOLE_ROW)
    return None


def _of_config(config: Any) -> Format | None:
    match config:
        case None | {"quant_method": "mxfp4"}:  # which quantizes only routed experts
            return Format("bf16")
        case {"quant_method": "fp8" | "fbgemm_fp8"}:
            return Format("fp8-block" if config.get("weight_block_size") else "fp8")
        case {"quant_method": "awq", "bits": 4}:
            return _int4(not config.get("zero_point", True), config.get("group_size", 128))
        case {"quant_method": "gptq", "bits": 4}:
            return _int4(config.get("sym", True), config.get("group_size", 128))
        case {"quant_algo": "FP8" | "FP8_PER_CHANNEL_PER_TOKEN"}:
            return Format("fp8")
        case {"quant_algo": "NVFP4" | "W4A16_NVFP4"}:
            return Format("fp4", NVFP4_GROUP)
        case {"quant_method": "compressed-tensors", "config_groups": dict(groups)}:
            return _of_scheme(next(iter(groups.values()), None))
    return None


def config_field(path: Path, name: str) -> Any:
    try:
        settings = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is not JSON: {error}") from error
    match settings:
        case {"text_config": dict(text)}:
            return settings.get(name) or text.get(name)
        case dict():
            return settings.get(name)
    raise ValueError(f"{path} must hold a JSON object")


def stored_format(model: str) -> Format:
    path = model_files(model)[0]
    if path.suffix == ".safetensors":
        return Format("bf16")
    config = config_field(path, "quantization_config")
    if config is None and (modelopt := path.with_name("hf_quant_config.json")).is_file():
        config = config_field(modelopt, "quantization")
    if found := _of_config(config):
        return found
    warnings.warn(f"No format of --weights matches the quantization of {model}, so it is read as bf16", stacklevel=2)
    return Format("bf16")
