"""SmolLM2 in FP8: quantized as it loads, or saved beforehand in the fp8 or the compressed-tensors format."""

import json
import shutil
from functools import partial
from pathlib import Path

import torch
from environment import ENGINE, SMOLLM2
from safetensors.torch import load_file, save_file

from fastbackend.bench.engines.accuracy import sample_text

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


def fp8_arguments(case, folder):
    """The engine's arguments. A checkpoint is written to `folder`."""
    if case not in FORMATS:
        return {"model": SMOLLM2, "quantization": "fp8", "kv_cache_dtype": "fp8" if ENGINE == "vllm" else "fp8_e4m3"}
    from huggingface_hub import snapshot_download

    patterns = ["*.json", "model.safetensors"]
    source = SMOLLM2 if Path(SMOLLM2).is_dir() else snapshot_download(SMOLLM2, allow_patterns=patterns)
    shutil.copytree(source, folder)
    tensors = load_file(folder / "model.safetensors")
    if case == "fp8-static":
        tensors |= _input_scales(folder)
    for name in [name for name in tensors if name.endswith("_proj.weight")]:
        weight = tensors[name].float()
        scale = (weight.abs().amax(1, keepdim=True) if case == "fp8-channels" else weight.abs().max()) / 448
        tensors[name], tensors[f"{name}_scale"] = (weight / scale).to(torch.float8_e4m3fn), scale
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": FORMATS[case]}))
    return {"model": str(folder)}
