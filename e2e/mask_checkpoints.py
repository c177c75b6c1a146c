"""Checkpoints of encoders, and of Gemma 3 with its tower. Each function returns the arguments and the reference."""

import json

import torch
from checkpoints import CONFIGS, SCORE_STD, random_model
from environment import SMOLLM2
from safetensors.torch import load_file, save_file

IMAGE_TOKENS = 144  # More than a tile of queries, and fewer than the window, past which vLLM drops an image's range.
_SIZES = {"vocab_size": 49152, "num_hidden_layers": 2, "hidden_size": 768, "intermediate_size": 1536}
_SIZES |= {"num_attention_heads": 12, "max_position_embeddings": 2048, "pad_token_id": 0}
_ENCODERS = {
    "bert": _SIZES,
    "modernbert": _SIZES | dict.fromkeys(("bos_token_id", "eos_token_id", "cls_token_id", "sep_token_id"), 1),
}
_SIGLIP = {"hidden_size": 288, "intermediate_size": 512, "num_attention_heads": 4, "num_hidden_layers": 2}
_SIGLIP |= {"image_size": 336, "patch_size": 14, "vision_use_head": False}
_GEMMA_TOKENS = {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>", "image_token": "<image_soft_token>"}


@torch.no_grad()
def write_encoder(model_type, folder, device):
    """With Sentence Transformers' files for the mean over tokens, so that every token's output counts."""
    from transformers import AutoConfig, AutoModel

    config = AutoConfig.for_model(model_type, **_ENCODERS[model_type])
    torch.manual_seed(0)
    with torch.device(device):
        model = AutoModel.from_config(config, dtype=torch.bfloat16)
    for name, parameter in model.named_parameters():
        if parameter.dim() > 1:
            parameter.normal_(std=parameter.shape[1] ** -0.5)
        else:
            parameter.add_(torch.randn_like(parameter), alpha=0.2)
        if name.endswith(("query.weight", "Wqkv.weight")):
            parameter[: config.hidden_size].mul_(SCORE_STD)
    model.save_pretrained(folder)
    steps = {"Transformer": "", "Pooling": "1_Pooling", "Normalize": "2_Normalize"}
    modules = [{"type": f"sentence_transformers.models.{kind}", "path": path} for kind, path in steps.items()]
    (folder / "modules.json").write_text(json.dumps(modules))
    (folder / "1_Pooling").mkdir()
    (folder / "1_Pooling/config.json").write_text(json.dumps({"pooling_mode_mean_tokens": True}))
    sizes = {"max_model_len": 2048, "max_num_batched_tokens": 2048}  # An encoder's prompt takes one step.
    # vLLM can score pairs with an encoder, and does not start without a tokenizer for that.
    return {"model": str(folder), "tokenizer": SMOLLM2, "runner": "pooling"} | sizes, folder


def write_gemma3_with_tower(folder, device):
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOLLM2, extra_special_tokens=_GEMMA_TOKENS)
    # vLLM looks these up in the vocabulary, to merge those around an image.
    tokenizer.add_tokens([lines for lines in ("\n" * count for count in range(1, 5)) if lines not in tokenizer.vocab])
    settings = {f"{name}_index": tokenizer.convert_tokens_to_ids(token) for name, token in _GEMMA_TOKENS.items()}
    settings |= {"model_type": "gemma3", "vision_config": _SIGLIP, "mm_tokens_per_image": IMAGE_TOKENS}
    settings["text_config"] = CONFIGS["gemma3"] | {"vocab_size": -(-len(tokenizer) // 64) * 64}
    model = random_model(settings, device)
    # The head is tied to this. The reference would want an image for each of these tokens that the model generated.
    model.get_input_embeddings().weight.data[settings["image_token_index"]] = 0
    model.save_pretrained(folder)
    weights = load_file(folder / "model.safetensors")  # vLLM knows only the names in the published checkpoints.
    published = {name.replace("tower.", "tower.vision_model."): weight for name, weight in weights.items()}
    save_file(published, folder / "renamed", {"format": "pt"})
    (folder / "renamed").replace(folder / "model.safetensors")
    images = transformers.Gemma3ImageProcessor(size=dict.fromkeys(("height", "width"), _SIGLIP["image_size"]))
    transformers.Gemma3Processor(images, tokenizer, image_seq_length=IMAGE_TOKENS).save_pretrained(folder)
    return {"model": str(folder), "limit_mm_per_prompt": {"image": 1}}, folder
