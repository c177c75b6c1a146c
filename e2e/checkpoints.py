"""Few-layer checkpoints with random weights, scaled so that every part of attention shows in the output."""

import json
from copy import deepcopy

import torch

from fastbackend.bench.models import resolve_model

# Attention scores get this standard deviation, so that a handful of keys hold most of each softmax.
SCORE_STD = 2.5
# Not a multiple of any page or tile size, and shorter than most prompts.
WINDOW = 200

_COMMON = {
    "vocab_size": 8192,
    "num_hidden_layers": 2,
    "hidden_size": 1024,
    "intermediate_size": 3072,
    "max_position_embeddings": 8192,
}
_LLAMA_8B = json.loads((resolve_model("llama-3.1-8b").folder / "config.json").read_text())
_GEMMA = {"sliding_window": WINDOW, "layer_types": ["sliding_attention", "full_attention"]}
_MROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_interleaved": True}
# Their norms scale by the weight plus one.
_OFFSET_NORMS = ("gemma2", "gemma3", "gemma3_text", "qwen3_5_text")


def _heads(heads, kv_heads, size):
    return {"num_attention_heads": heads, "num_key_value_heads": kv_heads, "head_dim": size}


CONFIGS = {
    "llama": _LLAMA_8B | {"num_hidden_layers": 3, "vocab_size": 8192, "bos_token_id": 1, "eos_token_id": 2},
    "llama-small": _COMMON | _heads(8, 2, 128) | {"model_type": "llama"},
    "phi3": _COMMON
    | _heads(8, 2, 128)
    | {"model_type": "phi3", "partial_rotary_factor": 0.75, "original_max_position_embeddings": 8192}
    | {"pad_token_id": 0, "eos_token_id": 2},
    "phi3-96": _COMMON
    | _heads(8, 8, 96)
    | {"model_type": "phi3", "hidden_size": 768, "original_max_position_embeddings": 8192}
    | {"pad_token_id": 0, "eos_token_id": 2},
    "qwen3.5": _COMMON
    | _heads(4, 2, 256)
    | {
        "model_type": "qwen3_5_text",
        "layer_types": ["linear_attention", "full_attention"],
        "linear_num_key_heads": 4,
        "linear_num_value_heads": 8,
        "rope_parameters": _MROPE | {"partial_rotary_factor": 0.25, "mrope_section": [11, 11, 10]},
    },
    "mistral": _COMMON | _heads(8, 2, 128) | {"model_type": "mistral", "sliding_window": WINDOW},
    "qwen2.5": _COMMON | _heads(14, 2, 64) | {"model_type": "qwen2", "hidden_size": 896},
    "qwen3": _COMMON | _heads(16, 8, 128) | {"model_type": "qwen3"},
    # The real cap of 50 would hardly bend scores of this size.
    "gemma2": _COMMON
    | _GEMMA
    | _heads(8, 4, 256)
    | {"model_type": "gemma2", "attn_logit_softcapping": 10.0, "hidden_act": "gelu_pytorch_tanh"},
    "gemma3": _COMMON | _GEMMA | _heads(4, 1, 256) | {"model_type": "gemma3_text"},
    # No experts. Its second layer has neither RoPE nor chunks, and stock needs chunks of whole pages.
    "llama4": _COMMON
    | _heads(10, 2, 128)
    | {"model_type": "llama4_text", "attention_chunk_size": 320, "no_rope_layers": [1, 0], "floor_scale": 512}
    | {"use_qk_norm": False, "moe_layers": [], "interleave_moe_layer_step": 3, "intermediate_size_mlp": 3072},
    # Its last two layers read the caches of the first two.
    "gemma4": _COMMON
    | _GEMMA
    | _heads(8, 2, 128)
    | {
        "model_type": "gemma4_text",
        "num_hidden_layers": 4,
        "layer_types": _GEMMA["layer_types"] * 2,
        "num_kv_shared_layers": 2,
        "global_head_dim": 128,
        "hidden_size_per_layer_input": 0,
    },
}
VISION_LANGUAGE = {
    "model_type": "qwen3_vl",
    "text_config": _COMMON | _heads(8, 2, 128) | {"rope_parameters": _MROPE | {"mrope_section": [24, 20, 20]}},
    "vision_config": {
        "depth": 2,
        "hidden_size": 256,
        "intermediate_size": 512,
        "num_heads": 4,
        "out_hidden_size": _COMMON["hidden_size"],
        "deepstack_visual_indexes": [0],
    },
}


@torch.no_grad()
def random_model(settings, device, seed=0):
    from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

    config = AutoConfig.for_model(**deepcopy(settings))
    kind = AutoModelForImageTextToText if "vision_config" in settings else AutoModelForCausalLM
    torch.manual_seed(seed)
    with torch.device(device):
        model = kind.from_config(config, dtype=torch.bfloat16)
    for parameter in model.parameters():
        if parameter.dim() > 1:
            parameter.normal_(std=parameter[0].numel() ** -0.5)
        else:  # biases and norm weights, which start out as constants that would hide a mistake
            parameter.add_(torch.randn_like(parameter), alpha=0.2)
    decoder, offset = model.get_decoder(), int(config.model_type in _OFFSET_NORMS)
    decoder = getattr(decoder, "model", decoder)  # Llama 4 calls itself its decoder.
    if config.tie_word_embeddings:
        # Mixed signs in the last norm, or the likeliest next token would always be the current one.
        decoder.norm.weight.normal_(mean=-offset)
    else:
        model.get_input_embeddings().weight.normal_()
    for attention in (layer.self_attn for layer in decoder.layers if hasattr(layer, "self_attn")):
        head_size = getattr(attention, "qk_head_dim", None) or attention.head_dim
        gain = SCORE_STD / (attention.scaling * head_size**0.5)
        if hasattr(attention, "q_norm"):
            attention.q_norm.weight.add_(offset).mul_(gain).sub_(offset)
        else:
            projection = attention.qkv_proj if hasattr(attention, "qkv_proj") else attention.q_proj
            projection.weight[: attention.o_proj.in_features].mul_(gain)
    return model


def write_checkpoint(name, folder, device, seed=0):
    """Returns the engine's arguments, and where the model is."""
    settings = dict(CONFIGS[name])
    # vLLM 0.26 wants the unused K and V weights of sharing layers, which Transformers would not create.
    sharing_layers = settings.pop("num_kv_shared_layers", 0)
    model = random_model(settings, device, seed)
    if sharing_layers:
        model.config.num_kv_shared_layers = sharing_layers
    model.save_pretrained(folder)
    return {"model": str(folder), "skip_tokenizer_init": True}, folder
