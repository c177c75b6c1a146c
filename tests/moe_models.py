"""The small mixtures of experts that both engines' tests load, in each family and weight format."""

import json
import shutil

import four_bit_formats
import fp8_formats
import torch
from four_bit_formats import awq, gptq, w4a16
from fp8_formats import BY_CHANNEL, FORMATS, SIZES, compressed
from random_model import save_random_model
from safetensors.torch import load_file, save_file
from torch import nn

_YARN = dict(rope_type="yarn", rope_theta=500.0, factor=4.0, original_max_position_embeddings=128)
# By model type.
FAMILIES = {
    "qwen3_moe": dict(num_experts=8, num_experts_per_tok=3, moe_intermediate_size=64, norm_topk_prob=True),
    # A shared expert times a sigmoid gate, as Qwen3.5 has, and weights that are not renormalized.
    "qwen2_moe": dict(
        num_experts=8, num_experts_per_tok=2, moe_intermediate_size=64, shared_expert_intermediate_size=96
    ),
    "mixtral": dict(num_local_experts=4, num_experts_per_tok=2),
    "llama4_text": dict(num_local_experts=4, intermediate_size_mlp=192, no_rope_layers=[0, 0]),
    "gpt_oss": dict(
        num_local_experts=8, num_experts_per_tok=2, intermediate_size=96, head_dim=64, sliding_window=16,
        rope_parameters=_YARN | dict(beta_fast=32.0, beta_slow=1.0, truncate=False),
    ),
    "qwen3_5_moe_text": dict(
        num_experts=8, num_experts_per_tok=2, moe_intermediate_size=64, shared_expert_intermediate_size=96,
        layer_types=["full_attention"] * 2, head_dim=64,
    ),
    # DeepSeek-V3's router, scaling factor and shared expert, without its latent attention.
    "glm4_moe": dict(
        n_routed_experts=16, num_experts_per_tok=3, n_group=4, topk_group=2, routed_scaling_factor=2.5,
        moe_intermediate_size=64, n_shared_experts=1, first_k_dense_replace=0,
    ),
}  # fmt: skip
# With every expert chosen, coarse rounding cannot change the choice.
WIDE = SIZES | dict(moe_intermediate_size=128, num_experts=3, num_experts_per_tok=3)
_TENSOR = {"strategy": "tensor"}
IN_BOTH_ENGINES = {
    "FP8 blocks": FORMATS["fp8 blocks"],
    "FP8 channels": (compressed(BY_CHANNEL, {"strategy": "token", "dynamic": True}), "weight_scale", (1, -1), False),
    "FP8 static": (compressed(_TENSOR, _TENSOR | {"dynamic": False}), "weight_scale", (-1, -1), True),
    "FP8 ModelOpt": ({"quant_method": "modelopt", "quant_algo": "FP8"}, "weight_scale", (-1, -1), True),
    "INT4 AWQ": awq(64),
    "INT4 GPTQ": gptq(32),
    "INT4 W4A16": w4a16(128),
}
_ROUTERS = [f"model.layers.{layer}.mlp.gate" for layer in range(2)]
_E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def save_mixture(folder, model_type, seed=0, **changes):
    """Saves a two-layer model with random weights, and returns it in fp32. `seed` changes only the experts."""
    model = save_random_model(folder, model_type, **FAMILIES[model_type] | changes)
    torch.manual_seed(seed)
    for name, tensor in model.state_dict().items():
        if ".experts." in name:
            # gpt-oss's gate and up must reach its clamps.
            spread = 1.0 if "bias" in name else 0.1 if model_type != "gpt_oss" else 0.4 if "gate_up" in name else 0.01
            tensor.copy_((torch.randn_like(tensor) * spread).bfloat16())
        elif name.endswith("e_score_correction_bias"):
            tensor.copy_(torch.linspace(-0.3, 0.3, len(tensor)).roll(5))
    model.save_pretrained(folder)
    return model


def _as_modules(tensors):
    """With the checkpoint's names, which are by expert where Transformers' own are by stack."""
    root = nn.Module()
    for name, tensor in tensors.items():
        *path, leaf = name.split(".")
        module = root
        for part in path:
            if not hasattr(module, part):
                module.add_module(part, nn.Module())
            module = getattr(module, part)
        module.register_parameter(leaf, nn.Parameter(tensor, requires_grad=False))
    return root


def quantize_mixture(folder, format, dtype=torch.float16):
    """Rewrites a Qwen3-MoE folder in a format of `fp8_formats` or `four_bit_formats`, and returns its model in fp32."""
    from transformers import AutoModelForCausalLM

    exact = folder.with_name(f"{folder.name}-exact")
    shutil.copytree(folder, exact, dirs_exist_ok=True)
    modules = _as_modules(load_file(folder / "model.safetensors"))
    if isinstance(format, four_bit_formats.Format):
        four_bit_formats.quantize_checkpoint(folder, modules, format, dtype)
    else:
        fp8_formats.quantize_checkpoint(folder, modules, *format)
    save_file(modules.state_dict(), exact / "model.safetensors", {"format": "pt"})

    settings = json.loads((folder / "config.json").read_text())
    quantization = settings["quantization_config"]
    key = {"fp8": "ignored_layers", "awq": "modules_to_not_convert"}.get(quantization["quant_method"], "ignore")
    quantization[key] = ["lm_head", *_ROUTERS]
    (folder / "config.json").write_text(json.dumps(settings))
    return AutoModelForCausalLM.from_pretrained(exact, dtype=torch.float32, attn_implementation="eager").eval()


def quantize_gpt_oss(folder, reference):
    """Rewrites the folder with experts in MXFP4, as the released models are, and gives `reference` their values."""
    tensors, parameters = load_file(folder / "model.safetensors"), dict(reference.named_parameters())
    for name in [name for name in tensors if name.endswith(("experts.gate_up_proj", "experts.down_proj"))]:
        blocks = tensors.pop(name).transpose(1, 2).unflatten(2, (-1, 32))
        exponents = (blocks.abs().amax(3, keepdim=True) / 6).log2().ceil()
        codes = (blocks[..., None] / exponents[..., None].exp2() - _E2M1).abs().argmin(4)
        parameters[name].data = (_E2M1[codes] * exponents.exp2()).flatten(2).transpose(1, 2).contiguous()
        tensors[f"{name}_blocks"] = (codes[..., ::2] | codes[..., 1::2] << 4).byte().contiguous()
        tensors[f"{name}_scales"] = (exponents[..., 0] + 127).byte().contiguous()
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    plain = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"]
    settings = json.loads((folder / "config.json").read_text())
    settings["quantization_config"] = {"quant_method": "mxfp4", "modules_to_not_convert": plain}
    (folder / "config.json").write_text(json.dumps(settings))


def wrap_llama_4(folder):
    """SGLang loads Llama 4's experts only as part of the model that may have a vision tower."""
    whole = {"model_type": "llama4", "architectures": ["Llama4ForConditionalGeneration"]}
    text = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(whole | {"dtype": text["dtype"], "text_config": text}))
    tensors = {f"language_model.{name}": tensor for name, tensor in load_file(folder / "model.safetensors").items()}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def assert_most_rows_close(logits, wanted, error):
    """`error` is a root mean square, as a share of the logits' spread.

    Rounding may tip a close choice between two experts, which changes that row and some after it. A fault in the
    routing or the weights changes nearly all.
    """
    errors = (logits - wanted).square().mean(-1).sqrt() / wanted.std()
    assert errors.isfinite().all() and errors.quantile(0.8) < error, errors.quantile(torch.tensor([0.5, 0.8, 1.0]))
