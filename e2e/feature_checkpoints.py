"""Checkpoints for drafters, reloading and images. Each function returns the engine's arguments and the reference."""

import json

import torch
from checkpoints import CONFIGS, VISION_LANGUAGE, random_model, write_checkpoint
from environment import SMOLLM2
from safetensors.torch import save_file

DRAFT_TOKENS = 3
_VISION_TOKENS = {
    "image_token": "<|image_pad|>",
    "video_token": "<|video_pad|>",
    "vision_start_token": "<|vision_start|>",
    "vision_end_token": "<|vision_end|>",
}


def _drafting(method, drafter):
    settings = {"method": method, "model": str(drafter), "num_speculative_tokens": DRAFT_TOKENS}
    return {"speculative_config": settings, "disable_log_stats": False}


def write_draft_model(folder, device):
    """The model drafts for itself, so only a fault in the drafter's steps gets drafts rejected."""
    arguments, source = write_checkpoint("qwen3", folder, device)
    return arguments | _drafting("draft_model", folder), source


@torch.no_grad()
def write_eagle3(folder, device):
    """A target whose first layer decides the next token, and a drafter that is a copy of that layer.

    Drafts are then mostly right, as long as the drafter's attention and cache are.
    """
    model = random_model(CONFIGS["llama-small"] | {"num_hidden_layers": 8}, device)
    first, *others = model.model.layers
    # The drafter's residual starts without the token's embedding.
    for faint in model.model.embed_tokens, *(layer.self_attn.o_proj for layer in others):
        faint.weight.mul_(0.01)
    for layer in others:
        layer.mlp.down_proj.weight.mul_(0.01)
    model.save_pretrained(folder)

    hidden = model.config.hidden_size
    tensors = {f"midlayer.{name}": weight for name, weight in first.state_dict().items()}
    for name in "q_proj", "k_proj", "v_proj":  # They read the embedding, and beside it the target's hidden state.
        weight = tensors[f"midlayer.self_attn.{name}.weight"]
        tensors[f"midlayer.self_attn.{name}.weight"] = torch.cat([weight, torch.zeros_like(weight)], 1)
    tensors |= {"norm.weight": model.model.norm.weight, "lm_head.weight": model.lm_head.weight}
    tensors |= {"fc.weight": torch.zeros(hidden, 3 * hidden)}
    # With `norm_before_residual`, this keeps the target's state, and later the drafter's own, out of the residual.
    tensors["midlayer.hidden_norm.weight"] = torch.zeros(hidden)
    drafter = folder / "drafter"
    drafter.mkdir()
    save_file({name: weight.cpu().bfloat16() for name, weight in tensors.items()}, drafter / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())
    config |= {"architectures": ["LlamaForCausalLMEagle3"], "num_hidden_layers": 1, "norm_before_residual": True}
    (drafter / "config.json").write_text(json.dumps(config))
    return {"model": str(folder), "skip_tokenizer_init": True} | _drafting("eagle3", drafter), folder


def write_twice(write, folder, device):
    """The engine starts on other weights than the reference's, which are beside them."""
    arguments, _ = write(folder, device, seed=1)
    return arguments, write(folder.with_name(f"{folder.name}-next"), device)[1]


def write_vision_language(folder, device):
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOLLM2)
    tokenizer.add_tokens(list(_VISION_TOKENS.values()), special_tokens=True)
    settings = {f"{name}_id": tokenizer.convert_tokens_to_ids(token) for name, token in _VISION_TOKENS.items()}
    settings["text_config"] = VISION_LANGUAGE["text_config"] | {"vocab_size": -(-len(tokenizer) // 64) * 64}
    random_model(VISION_LANGUAGE | settings, device).save_pretrained(folder)
    images = transformers.Qwen2VLImageProcessor(patch_size=16, size={"shortest_edge": 2**12, "longest_edge": 2**18})
    videos = transformers.Qwen3VLVideoProcessor()
    transformers.Qwen3VLProcessor(images, tokenizer, videos).save_pretrained(folder)
    return {"model": str(folder), "limit_mm_per_prompt": {"image": 1, "video": 0}}, folder
