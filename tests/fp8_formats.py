"""The FP8 checkpoint formats that both engines load."""

import json

import torch
from safetensors.torch import load_file, save_file

SIZES = dict(hidden_size=256, intermediate_size=384, head_dim=128, num_attention_heads=2, num_key_value_heads=1)
# A wrong or missing scale gives several times this much, as a share of the logits' spread.
ROUNDING = 0.25
# Far apart, so that quantizing for another projection than the one that reads shows.
INPUT_SCALES = dict(q_proj=0.025, k_proj=0.025, v_proj=0.025, o_proj=0.06, gate_proj=0.15, up_proj=0.15, down_proj=0.4)


def compressed(weights, activations):
    floats = {"num_bits": 8, "type": "float", "symmetric": True}
    group = {
        "targets": ["Linear"],
        "weights": floats | weights,
        "input_activations": activations and floats | activations,
    }
    return {
        "quant_method": "compressed-tensors",
        "format": "float-quantized",
        "config_groups": {"all": group},
        "ignore": ["lm_head"],
    }


BY_CHANNEL = {"strategy": "channel"}
# The config, the name and extent of a weight's scales, and whether the input's scale is stored.
FORMATS = {
    "fp8 blocks": (
        {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]},
        "weight_scale_inv", (128, 128), False,
    ),
    "dynamic": (compressed(BY_CHANNEL, {"strategy": "token", "dynamic": True}), "weight_scale", (1, -1), False),
    "static": (compressed(BY_CHANNEL, {"strategy": "tensor", "dynamic": False}), "weight_scale", (1, -1), True),
    "fp8 tensors": ({"quant_method": "fp8", "activation_scheme": "dynamic"}, "weight_scale", (-1, -1), False),
}  # fmt: skip


def quantize_checkpoint(folder, reference, config, scale_name, extent, static):
    """Rewrites the folder, and gives `reference` the weights that it then stands for."""
    tensors, parameters = load_file(folder / "model.safetensors"), dict(reference.named_parameters())
    for name in [name for name in tensors if name.endswith("_proj.weight")]:
        weight = tensors[name] / 2
        rows, columns = (size if span < 0 else span for size, span in zip(weight.shape, extent, strict=True))
        blocks = weight.unflatten(1, (-1, columns)).unflatten(0, (-1, rows))
        # Scales that differ from block to block by more than the weights do.
        scale = blocks.abs().amax((1, 3), keepdim=True) / 448
        scale *= 1 + 3 * torch.rand_like(scale)
        values = (blocks / scale).to(torch.float8_e4m3fn)
        parameters[name].data = (values.float() * scale).view(weight.shape)
        tensors[name] = values.view(weight.shape)
        tensors[name.replace("weight", scale_name)] = scale[:, 0, :, 0] if extent != (-1, -1) else scale.view(())
        if config["quant_method"] == "modelopt":  # It stores a channel's scales as a vector.
            tensors[name.replace("weight", scale_name)] = scale.squeeze()
        if static:
            tensors[name.replace("weight", "input_scale")] = torch.tensor([INPUT_SCALES[name.split(".")[-2]]])
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    settings = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(settings | {"quantization_config": config}))
