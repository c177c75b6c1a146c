"""Models saved in 4 bits, each beside the fp32 model that it stands for."""

import shutil
from pathlib import Path

import torch
from checkpoints import write_checkpoint
from environment import SMOLLM2
from four_bit_formats import quantize_checkpoint
from lora_adapter import write_adapter


def write_four_bit(format, base, folder, device, seed=0, dtype=torch.bfloat16):
    """The engine's arguments, and where the dequantized model is. `base` is a random model, or None for SmolLM2."""
    from huggingface_hub import snapshot_download
    from transformers import AutoModelForCausalLM

    arguments, source = {}, SMOLLM2
    if base:
        arguments, source = write_checkpoint(base, folder.with_name(f"{folder.name}-bf16"), device, seed)
    elif not Path(source).is_dir():
        source = snapshot_download(source, allow_patterns=["*.json", "model.safetensors"])
    shutil.copytree(source, folder)
    model = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    quantize_checkpoint(folder, model, format, dtype)
    model.save_pretrained(dequantized := folder.with_name(f"{folder.name}-dequantized"))
    return arguments | {"model": str(folder), "dtype": str(dtype).removeprefix("torch.")}, dequantized


def write_four_bit_with_adapter(format, folder, device):
    arguments, dequantized = write_four_bit(format, None, folder, device)
    adapter, merged = write_adapter(folder.with_name(f"{folder.name}-adapter"), dequantized)
    return adapter | arguments, merged
