"""A random LoRA adapter for SmolLM2, and the same model with it merged in."""

import json

import torch
from environment import SMOLLM2
from safetensors.torch import save_file

RANK = 8
# Of each weight's size. It moves log-probabilities by far more than the tests allow, so an ignored adapter fails them.
STRENGTH = 0.15


@torch.no_grad()
def write_adapter(folder, source=SMOLLM2):
    """Returns the engine's arguments, and where the merged model is."""
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    generator, tensors, targets = torch.Generator().manual_seed(0), {}, set()
    for name, layer in model.named_modules():
        if name.endswith("_proj"):
            down = torch.randn(RANK, layer.in_features, generator=generator).bfloat16()
            up = torch.randn(layer.out_features, RANK, generator=generator)
            up = (up * STRENGTH * layer.weight.std() / RANK**0.5).bfloat16()
            layer.weight += up.float() @ down.float()
            tensors |= {f"base_model.model.{name}.lora_A.weight": down, f"base_model.model.{name}.lora_B.weight": up}
            targets.add(name.rpartition(".")[2])
    model.save_pretrained(folder / "merged")
    save_file(tensors, folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": RANK, "lora_alpha": RANK, "target_modules": sorted(targets)}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return {"model": SMOLLM2, "enable_lora": True, "lora_path": str(folder)}, str(folder / "merged")
