"""Saves Transformers' models in forms that only SGLang loads."""

import json

import torch
from safetensors.torch import save_file


@torch.no_grad()
def save_with_eagle(target, folder, dtype):
    """Makes a two-layer Llama's first layer mostly decide the next token. Returns the folder of a copy that drafts.

    The second layer overrules it often enough that a tree's other branches get accepted too.
    """
    first, second = target.model.layers
    # The drafter has no norm before its first layer, or after its last.
    embeddings = target.model.embed_tokens.weight
    embeddings.copy_((embeddings / embeddings.float().square().mean(1, keepdim=True).sqrt()).to(dtype))
    for norm in first.input_layernorm, target.model.norm:
        norm.weight.fill_(1)
    for faint in second.self_attn.o_proj, second.mlp.down_proj:
        faint.weight.copy_((faint.weight / 4).to(dtype))
    target.save_pretrained(folder)

    hidden = target.config.hidden_size
    tensors = {f"layers.0.{name}": weight for name, weight in first.state_dict().items() if "input_" not in name}
    tensors |= {"fc.weight": torch.eye(hidden, 2 * hidden), "fc.bias": torch.zeros(hidden)}  # the embedding alone
    drafter = folder / "drafter"
    drafter.mkdir()
    save_file({name: weight.cpu().to(dtype) for name, weight in tensors.items()}, drafter / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())
    config |= {"architectures": ["LlamaForCausalLMEagle"], "num_hidden_layers": 1}
    (drafter / "config.json").write_text(json.dumps(config))
    return drafter


def save_llama_4(model, folder):
    """RoPE pairs neighbours in Transformers, and halves in SGLang, which reorders only a checkpoint with a tower."""
    tensors = model.state_dict()
    for name in [name for name in tensors if name.endswith(("q_proj.weight", "k_proj.weight"))]:
        pairs = tensors[name].unflatten(0, (-1, model.config.head_dim // 2, 2))
        tensors[name] = pairs.transpose(1, 2).flatten(0, 2)
    model.save_pretrained(folder, state_dict=tensors)
