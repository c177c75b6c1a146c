"""Two-layer mixtures of experts with random weights, in each family and weight format."""

import torch
from checkpoints import WINDOW, random_model
from moe_models import quantize_gpt_oss, quantize_mixture, wrap_llama_4

_COMMON = {"vocab_size": 8192, "num_hidden_layers": 2, "hidden_size": 1024, "max_position_embeddings": 8192}
_COMMON |= {"num_attention_heads": 8, "num_key_value_heads": 2, "head_dim": 128}
_COMMON |= {"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": None}
_NARROW = _COMMON | {"moe_intermediate_size": 384, "num_experts_per_tok": 4}
_YARN = {"rope_type": "yarn", "rope_theta": 1.5e5, "factor": 2.0, "original_max_position_embeddings": 4096}

MIXTURES = {
    "qwen3": _NARROW | {"model_type": "qwen3_moe", "num_experts": 32, "norm_topk_prob": True},
    # Without the recurrent layers, which the dense case has.
    "qwen3.5": _NARROW
    | {"model_type": "qwen3_5_moe_text", "num_experts": 32, "shared_expert_intermediate_size": 512}
    | {"layer_types": ["full_attention"] * 2, "head_dim": 256},
    # Qwen3.5's block of experts, without its hybrid cache.
    "qwen2": _NARROW | {"model_type": "qwen2_moe", "num_experts": 32, "shared_expert_intermediate_size": 512},
    "mixtral": _COMMON | {"model_type": "mixtral", "intermediate_size": 2048, "num_local_experts": 8},
    "llama4": _COMMON
    | {"model_type": "llama4_text", "intermediate_size": 1024, "num_local_experts": 8, "no_rope_layers": [0, 0]},
    # As in the released models, neither size is a multiple of 128.
    "gpt-oss": _COMMON
    | {"model_type": "gpt_oss", "hidden_size": 960, "intermediate_size": 960, "num_local_experts": 8}
    | {"num_attention_heads": 16, "head_dim": 64, "sliding_window": WINDOW}
    | {"rope_parameters": _YARN | {"beta_fast": 32.0, "beta_slow": 1.0, "truncate": False}},
    "deepseek": {name: value for name, value in _NARROW.items() if name != "head_dim"}
    | {"model_type": "deepseek_v3", "n_routed_experts": 32, "first_k_dense_replace": 0, "num_key_value_heads": 8}
    | {"q_lora_rank": None, "topk_method": "noaux_tc", "scoring_func": "sigmoid"},
}


@torch.no_grad()
def _random_mixture(name, device, seed, **changes):
    model = random_model(MIXTURES[name] | changes, device, seed)
    # These two store a matrix with its inputs first.
    inputs = 1 if name in ("llama4", "gpt-oss") else 2
    for path, tensor in model.state_dict().items():
        if ".experts." in path and tensor.dim() == 3:
            # gpt-oss's gate and up must reach its clamps.
            gain = (4 if "gate_up" in path else 0.1) if name == "gpt-oss" else 1.5
            tensor.normal_(std=gain * tensor.shape[inputs] ** -0.5)
        elif ".experts." in path or path.endswith("e_score_correction_bias"):
            tensor.normal_(std=0.1)
    return model


def write_mixture(name, folder, device, seed=0):
    """Returns the engine's arguments, and where the model is."""
    _random_mixture(name, device, seed).save_pretrained(folder)
    return {"model": str(folder), "skip_tokenizer_init": True}, folder


def write_quantized_mixture(format, folder, device, seed=0):
    """Qwen3-MoE in a format of `fp8_formats` or `four_bit_formats`, beside the model that it stands for."""
    arguments, _ = write_mixture("qwen3", folder, device, seed)
    return arguments, quantize_mixture(folder, format, torch.bfloat16).name_or_path


def write_gpt_oss_in_mxfp4(folder, device, seed=0):
    model = _random_mixture("gpt-oss", device, seed).cpu()
    model.save_pretrained(folder)
    quantize_gpt_oss(folder, model.float())
    model.save_pretrained(exact := folder.with_name(f"{folder.name}-exact"))
    return {"model": str(folder), "skip_tokenizer_init": True}, exact


def write_llama_4_for_sglang(folder, device):
    """SGLang's first three layers have RoPE, whatever the config says."""
    model = _random_mixture("llama4", device, 0, no_rope_layers=[1, 1], use_qk_norm=False)
    model.save_pretrained(exact := folder.with_name(f"{folder.name}-exact"))
    model.save_pretrained(folder)
    wrap_llama_4(folder)
    return {"model": str(folder), "skip_tokenizer_init": True, "enable_multimodal": False}, exact


def write_deepseek_for_sglang(folder, device):
    """With YaRN and `moe_layer_freq`, as the released models have."""
    yarn = _YARN | {"mscale": 1.0, "mscale_all_dim": 1.0}
    _random_mixture("deepseek", device, 0, rope_parameters=yarn, moe_layer_freq=1).save_pretrained(folder)
    return {"model": str(folder), "skip_tokenizer_init": True}, folder
