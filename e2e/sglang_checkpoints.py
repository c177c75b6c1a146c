"""Checkpoints that SGLang needs in another form than vLLM. Each function returns the arguments and the reference."""

import json

import torch
from checkpoints import CONFIGS, random_model, write_checkpoint
from feature_checkpoints import write_vision_language
from mask_checkpoints import write_encoder, write_gemma3_with_tower
from sglang_formats import save_llama_4, save_with_eagle

DRAFT_STEPS = 3


def _drafting(algorithm, drafter, branches, tokens):
    sizes = {"speculative_num_steps": DRAFT_STEPS}
    sizes |= {"speculative_eagle_topk": branches, "speculative_num_draft_tokens": tokens}
    return {"speculative_algorithm": algorithm, "speculative_draft_model_path": str(drafter)} | sizes


def write_eagle(branches, tokens, folder, device):
    drafter = save_with_eagle(random_model(CONFIGS["llama-small"], device), folder, torch.bfloat16)
    return {"model": str(folder), "skip_tokenizer_init": True} | _drafting("EAGLE", drafter, branches, tokens), folder


def write_own_drafter(folder, device):
    arguments, source = write_checkpoint("qwen3", folder, device)
    return arguments | _drafting("STANDALONE", folder, 1, DRAFT_STEPS + 1), source


def write_llama_4(folder, device):
    """SGLang takes every fourth layer for one without RoPE and chunks, whatever the config says."""
    layers = {"num_hidden_layers": 4, "no_rope_layers": [1, 1, 1, 0], "interleave_moe_layer_step": 5}
    model = random_model(CONFIGS["llama4"] | layers, device)
    model.save_pretrained(folder / "reference")
    save_llama_4(model, folder / "served")
    return {"model": str(folder / "served"), "skip_tokenizer_init": True}, folder / "reference"


def write_bert(folder, device):
    write_encoder("bert", folder, device)
    config = json.loads((folder / "config.json").read_text()) | {"position_embedding_type": "absolute"}
    (folder / "config.json").write_text(json.dumps(config))
    whole_prompts = {"disable_radix_cache": True, "chunked_prefill_size": -1, "enable_mixed_chunk": False}
    sizes = {"context_length": config["max_position_embeddings"]}
    return {"model": str(folder), "skip_tokenizer_init": True, "is_embedding": True} | whole_prompts | sizes, folder


def write_gemma3_with_images(folder, device):
    """SGLang's tower has this activation whatever the config says, and by default drops a request's images."""
    write_gemma3_with_tower(folder, device)
    config = json.loads((folder / "config.json").read_text())
    config["vision_config"]["hidden_act"] = "quick_gelu"
    (folder / "config.json").write_text(json.dumps(config))
    return {"model": str(folder), "enable_multimodal": True}, folder


def write_qwen3_with_images(folder, device):
    write_vision_language(folder, device)
    return {"model": str(folder)}, folder
