"""The 4-bit checkpoint formats that both engines load. compressed-tensors does all rounding, and writes its own."""

import json
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from safetensors.torch import load_file, save_file

# The output that each nibble of an AWQ word holds.
AWQ_ORDER = [0, 2, 4, 6, 1, 3, 5, 7]


class Format(NamedTuple):
    config: dict
    weights: dict  # compressed-tensors' description of the rounding
    write: Callable  # given the weight, its scales and so on by compressed-tensors' names, and the scheme: the tensors


def words(codes, order=range(8)):
    """Eight neighbours along the last dimension in each int32."""
    nibbles = codes.long().unflatten(-1, (-1, 8))[..., list(order)]
    return (nibbles << torch.arange(0, 32, 4)).sum(-1).int().contiguous()


def _compress(name, tensors, scheme):
    from compressed_tensors.compressors import BaseCompressor

    return BaseCompressor.get_value_from_registry(name).compress(tensors, scheme)


def _unsigned(tensors, scheme):
    """Codes, scales and zero points, with the inputs along the first dimension."""
    from compressed_tensors.quantization.lifecycle.forward import quantize

    scales, zeros = tensors["weight_scale"], tensors["weight_zero_point"]
    codes = quantize(tensors["weight"], scales, zeros, scheme.weights, dtype=torch.int8)
    return codes.T + 8, scales.T, zeros.T.long() + 8


def _write_awq(tensors, scheme):
    codes, scales, zeros = _unsigned(tensors, scheme)
    return {"qweight": words(codes, AWQ_ORDER), "scales": scales, "qzeros": words(zeros, AWQ_ORDER)}


def _write_gptq(version, tensors, scheme):
    codes, scales, zeros = _unsigned(tensors, scheme)
    short = 1 if version == 1 else 0
    assert zeros.min() >= short, "the first version cannot store a zero point of 0"
    groups = torch.arange(len(codes), dtype=torch.int32) // (len(codes) // len(scales))
    return {"qweight": words(codes.T).T, "scales": scales, "qzeros": words(zeros - short), "g_idx": groups}


def _write_modelopt(more, tensors, scheme):
    stored = _compress("nvfp4-pack-quantized", tensors, scheme)
    factor = 1 / stored["weight_global_scale"][0]
    named = {"weight": stored["weight_packed"], "weight_scale": stored["weight_scale"], "weight_scale_2": factor}
    return named | {name: torch.tensor(value) for name, value in more.items()}


def _integers(group, symmetric, bits=4):
    extent = {"strategy": "group", "group_size": group} if group > 0 else {"strategy": "channel"}
    return {"num_bits": bits, "type": "int", "symmetric": symmetric} | extent


def _compressed(name, weights):
    groups = {"all": {"targets": ["Linear"], "weights": weights, "format": name}}
    config = {"quant_method": "compressed-tensors", "format": name, "config_groups": groups, "ignore": ["lm_head"]}
    return Format(config | {"quantization_status": "compressed"}, weights, partial(_compress, name))


def awq(group):
    config = {"quant_method": "awq", "bits": 4, "group_size": group, "zero_point": True, "version": "gemm"}
    return Format(config, _integers(group, symmetric=False), _write_awq)


def gptq(group, symmetric=True, version=1):
    config = {"quant_method": "gptq", "bits": 4, "group_size": group, "sym": symmetric, "desc_act": False}
    config["checkpoint_format"] = "gptq" if version == 1 else "gptq_v2"
    return Format(config, _integers(group, symmetric), partial(_write_gptq, version))


def w4a16(group, symmetric=True, bits=4):
    return _compressed("pack-quantized", _integers(group, symmetric, bits))


_E2M1 = {"num_bits": 4, "type": "float", "symmetric": True}
MXFP4 = _compressed(
    "mxfp4-pack-quantized", _E2M1 | {"strategy": "group", "group_size": 32, "scale_dtype": "torch.uint8"}
)
NVFP4 = _compressed(
    "nvfp4-pack-quantized", _E2M1 | {"strategy": "tensor_group", "group_size": 16, "scale_dtype": "torch.float8_e4m3fn"}
)
_MODELOPT = {"quant_method": "modelopt", "group_size": 16, "ignore": ["lm_head"]}
MODELOPT_W4A16 = Format(_MODELOPT | {"quant_algo": "W4A16_NVFP4"}, NVFP4.weights, partial(_write_modelopt, {}))
MODELOPT_W4A4 = Format(
    _MODELOPT | {"quant_algo": "NVFP4"}, NVFP4.weights, partial(_write_modelopt, {"input_scale": 0.01})
)


def quantize_weight(weight, format, dtype):
    """The tensors that a checkpoint has for this weight, and the fp32 matrix that they stand for."""
    from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme
    from compressed_tensors.quantization.lifecycle.forward import fake_quantize
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    arguments, weight = QuantizationArgs(**format.weights), weight.float()
    extremes = weight.unflatten(1, (-1, arguments.group_size or weight.shape[1])).aminmax(dim=-1)
    whole = generate_gparam(*weight.aminmax()) if arguments.strategy == "tensor_group" else None
    scales, zeros = calculate_qparams(*extremes, arguments, whole)
    if arguments.type == "int":
        scales = scales.to(dtype).float()  # as the engine will hold them
    tensors = {"weight": weight, "weight_scale": scales, "weight_zero_point": zeros}
    tensors |= {} if whole is None else {"weight_global_scale": whole}
    stored = format.write(tensors, QuantizationScheme(targets=["Linear"], weights=arguments))
    stored |= {name: stored[name].to(dtype) for name in ("scales", "weight_scale") if _is_fp32(stored.get(name))}
    return stored, fake_quantize(weight, scales, zeros, arguments, global_scale=whole)


def _is_fp32(tensor):
    return tensor is not None and tensor.dtype == torch.float32


def quantize_checkpoint(folder, reference, format, dtype=torch.float16):
    """Rewrites the folder, and gives `reference` the weights that it then stands for."""
    tensors = load_file(folder / "model.safetensors")
    for name, layer in reference.named_modules():
        if name.endswith("_proj"):
            with torch.compiler.set_stance("force_eager"):  # Some releases of the library would compile for a minute.
                stored, layer.weight.data = quantize_weight(tensors.pop(f"{name}.weight"), format, dtype)
            tensors |= {f"{name}.{key}": tensor.contiguous() for key, tensor in stored.items()}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    settings = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(settings | {"quantization_config": format.config}))
