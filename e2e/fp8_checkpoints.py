"""Models in FP8: quantized as they load, or saved beforehand in the fp8 or the compressed-tensors format."""

import json
import shutil
from functools import partial
from pathlib import Path

import torch
from checkpoints import write_checkpoint
from environment import ENGINE, SMOLLM2
from safetensors.torch import load_file, save_file

from fastbackend.compare.accuracy import sample_text

_FLOATS = {"num_bits": 8, "type": "float", "symmetric": True}
_BY_CHANNEL_AND_TOKEN = {
    "targets": ["Linear"],
    "weights": _FLOATS | {"strategy": "channel"},
    "input_activations": _FLOATS | {"strategy": "token", "dynamic": True},
}
FORMATS = {
    "fp8-tensors": {"quant_method": "fp8", "activation_scheme": "dynamic"},
    "fp8-static": {"quant_method": "fp8", "activation_scheme": "static"},
    "fp8-channels": {
        "quant_method": "compressed-tensors",
        "format": "float-quantized",
        "config_groups": {"all": _BY_CHANNEL_AND_TOKEN},
        "ignore": ["lm_head"],
    },
    "fp8-blocks": {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]},
}
FP8_CASES = ["fp8-online", *FORMATS]


@torch.inference_mode()
def _input_scales(folder):
    """For each projection, the scale at which its inputs on some text fill half of e4m3's range."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model, scales = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32), {}

    def note(name, module, inputs):
        scales[f"{name}.input_scale"] = inputs[0].abs().max() / 224

    for name, module in model.named_modules():
        if name.endswith("_proj"):
            module.register_forward_pre_hook(partial(note, name))
    model(torch.tensor([AutoTokenizer.from_pretrained(folder).encode(sample_text()[:5000])[:256]]))
    return scales


def _quantized(case, name, weight):
    if case == "fp8-blocks":
        blocks = weight.unflatten(1, (-1, 128)).unflatten(0, (-1, 128))
        # Random weights would give every block the same scale.
        scale = blocks.abs().amax((1, 3), keepdim=True) / 448
        scale *= 1 + 3 * torch.rand(scale.shape, generator=torch.Generator().manual_seed(0))
        return {name: (blocks / scale).to(torch.float8_e4m3fn).view_as(weight), f"{name}_scale_inv": scale[:, 0, :, 0]}
    scale = (weight.abs().amax(1, keepdim=True) if case == "fp8-channels" else weight.abs().max()) / 448
    return {name: (weight / scale).to(torch.float8_e4m3fn), f"{name}_scale": scale}


def write_fp8(case, folder, device):
    """The engine's arguments, and where the model is in 16 bits."""
    from huggingface_hub import snapshot_download

    arguments, source = {"model": str(folder)}, SMOLLM2
    if case == "fp8-online":
        cache = "fp8" if ENGINE == "vllm" else "fp8_e4m3"
        return {"model": source, "quantization": "fp8", "kv_cache_dtype": cache}, source
    if case == "fp8-blocks":  # SmolLM2's sizes are not multiples of 128.
        arguments["skip_tokenizer_init"], source = True, folder.with_suffix(".bf16")
        write_checkpoint("qwen3", source, device)
    elif not Path(source).is_dir():
        source = snapshot_download(source, allow_patterns=["*.json", "model.safetensors"])
    shutil.copytree(source, folder)
    tensors = load_file(folder / "model.safetensors")
    if case == "fp8-static":
        tensors |= _input_scales(folder)
    for name in [name for name in tensors if name.endswith("_proj.weight")]:
        tensors |= _quantized(case, name, tensors[name].float())
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": FORMATS[case]}))
    return arguments, source
