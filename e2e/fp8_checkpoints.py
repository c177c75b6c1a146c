"""Models saved in FP8, in the fp8, compressed-tensors and ModelOpt formats."""

import json
import shutil
from functools import partial
from pathlib import Path

import torch
from checkpoints import write_checkpoint
from environment import SMOLLM2
from safetensors.torch import load_file, save_file

from fastbackend.compare.accuracy import sample_text

_FLOATS = {"num_bits": 8, "type": "float", "symmetric": True}
_BY_CHANNEL_AND_TOKEN = {
    "targets": ["Linear"],
    "weights": _FLOATS | {"strategy": "channel"},
    "input_activations": _FLOATS | {"strategy": "token", "dynamic": True},
}
_COMPRESSED = {
    "quant_method": "compressed-tensors",
    "format": "float-quantized",
    "config_groups": {"all": _BY_CHANNEL_AND_TOKEN},
    "ignore": ["lm_head"],
}
_ROTATED, _ROTATION_SIZE = ("q_proj", "k_proj", "v_proj", "gate_proj", "up_proj"), 64
_TARGETS = [f"re:.*{name}$" for name in _ROTATED]
_ROTATION = {
    "type": "random-hadamard",
    "head_dim": _ROTATION_SIZE,
    "apply": [
        {"targets": _TARGETS, "location": "input"},
        {"targets": _TARGETS, "location": "weight_input", "inverse": True},
    ],
}
FORMATS = {
    "tensors": {"quant_method": "fp8", "activation_scheme": "dynamic"},
    "static": {"quant_method": "fp8", "activation_scheme": "static"},
    "channels": _COMPRESSED,
    "blocks": {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]},
    "modelopt": {"quant_method": "modelopt", "quant_algo": "FP8", "ignore": ["lm_head"]},
    "rotated": _COMPRESSED | {"transform_config": {"config_groups": {"v": _ROTATION}}},
}


@torch.inference_mode()
def _input_scales(folder, has_tokenizer):
    """For each projection, the scale at which its inputs on some text fill half of e4m3's range."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model, scales = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32), {}

    def note(name, module, inputs):
        scales[f"{name}.input_scale"] = inputs[0].abs().max() / 224

    for name, module in model.named_modules():
        if name.endswith("_proj"):
            module.register_forward_pre_hook(partial(note, name))
    tokens = AutoTokenizer.from_pretrained(folder).encode(sample_text()[:5000]) if has_tokenizer else range(256)
    model(torch.tensor([tokens[:256]]))
    return scales


def _quantized(form, name, weight):
    if form == "blocks":
        blocks = weight.unflatten(1, (-1, 128)).unflatten(0, (-1, 128))
        # Random weights would give every block the same scale.
        scale = blocks.abs().amax((1, 3), keepdim=True) / 448
        scale *= 1 + 3 * torch.rand(scale.shape, generator=torch.Generator().manual_seed(0))
        return {name: (blocks / scale).to(torch.float8_e4m3fn).view_as(weight), f"{name}_scale_inv": scale[:, 0, :, 0]}
    scale = (weight.abs().amax(1, keepdim=True) if form in ("channels", "rotated") else weight.abs().max()) / 448
    return {name: (weight / scale).to(torch.float8_e4m3fn), f"{name}_scale": scale}


def _rotated(name, weight):
    """The weight that undoes a rotation of its input, and that rotation as compressed-tensors stores it."""
    hadamard = torch.ones(1, 1)
    while len(hadamard) < _ROTATION_SIZE:
        hadamard = torch.kron(torch.tensor([[1.0, 1], [1, -1]]), hadamard)
    rotated = weight.float().unflatten(1, (-1, _ROTATION_SIZE)) @ hadamard / _ROTATION_SIZE**0.5
    return {name: rotated.flatten(1), name.replace(".weight", ".v_input.weight"): hadamard.bfloat16()}


def write_fp8(form, base, folder, device, seed=0):
    """The engine's arguments, and where the model is in 16 bits. `base` is a random model, or None for SmolLM2."""
    from huggingface_hub import snapshot_download

    arguments, source = {}, SMOLLM2
    if base:
        arguments, source = write_checkpoint(base, folder.with_name(f"{folder.name}-bf16"), device, seed)
    elif not Path(source).is_dir():
        source = snapshot_download(source, allow_patterns=["*.json", "model.safetensors"])
    shutil.copytree(source, folder)
    tensors = load_file(folder / "model.safetensors")
    if form in ("static", "modelopt"):
        tensors |= _input_scales(folder, has_tokenizer=not base)
    for name in [name for name in tensors if name.endswith("_proj.weight")]:
        if form == "rotated" and name.split(".")[-2] in _ROTATED:
            tensors |= _rotated(name, tensors[name])
        tensors |= _quantized(form, name, tensors[name].float())
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": FORMATS[form]}))
    return arguments | {"model": str(folder)}, source
