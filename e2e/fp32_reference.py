"""Measures an engine against Transformers in fp32, and Transformers' own rounding against the same."""

import torch
from environment import ENGINE
from in_engine import picture


def load_reference(location, device, dtype=torch.float32):
    from transformers import AutoConfig, AutoModel, AutoModelForCausalLM, AutoModelForImageTextToText

    config = AutoConfig.from_pretrained(location)
    kind = AutoModelForImageTextToText if hasattr(config, "vision_config") else AutoModelForCausalLM
    if config.model_type.endswith("bert"):
        kind = AutoModel
    # Only the eager implementation applies a soft cap.
    return kind.from_pretrained(location, dtype=dtype, attn_implementation="eager").to(device)


def _through_e4m3(rows):
    scale = rows.float().abs().amax(-1, keepdim=True).clamp_min(1e-12) / 448
    return ((rows / scale).to(torch.float8_e4m3fn).float() * scale).to(rows.dtype)


def load_rounded(location, device, fp8):
    """The model in bf16. With `fp8`, its projections' weights and inputs are rounded to e4m3 too, row by row."""
    model = load_reference(location, device, torch.bfloat16)
    for name, layer in model.named_modules():
        if fp8 and name.endswith("_proj"):
            layer.weight.data = _through_e4m3(layer.weight.data)
            layer.register_forward_pre_hook(lambda _, inputs: _through_e4m3(inputs[0]))
        elif fp8 and name.endswith(".experts"):
            for stack in layer.gate_up_proj, layer.down_proj:
                stack.data = _through_e4m3(stack.data)
            layer.register_forward_pre_hook(lambda _, inputs: (_through_e4m3(inputs[0]), *inputs[1:]))
    return model


def load_jittered(location, device):
    """The model in fp32, with each product off by up to bf16's rounding, and differently in every pass."""
    model, generator = load_reference(location, device), torch.Generator(device).manual_seed(0)

    def jitter(layer, inputs, output):
        return output * torch.empty_like(output).uniform_(1 - 2**-8, 1 + 2**-8, generator=generator)

    for layer in model.modules():
        if type(layer) is torch.nn.Linear:
            layer.register_forward_hook(jitter)
    return model


def _logprobs(model, tokens):
    ids, image = torch.tensor([tokens], device=model.device), {}
    if hasattr(model.config, "vision_config") and model.config.image_token_id in tokens:
        from transformers import AutoProcessor

        pixels = AutoProcessor.from_pretrained(model.name_or_path).image_processor(picture(), return_tensors="pt")
        pixels.pop("num_crops", None)
        kinds = "token_type_ids" if model.config.model_type == "gemma3" else "mm_token_type_ids"
        image = {**pixels.to(model.device), kinds: (ids == model.config.image_token_id).int()}
    with torch.backends.cudnn.flags(enabled=False):  # Its convolutions round to TF32.
        return model(ids, use_cache=False, **image).logits[0].float().log_softmax(-1)


@torch.inference_mode()
def position_errors(model, requests, rounded=None):
    """For each scored position, the mean absolute error over the tokens that the engine listed there.

    The reference reads the engine's own tokens, so an early difference in what was generated does not grow.
    With `rounded`, the errors are that model's instead of the engine's.
    """
    errors, context, exact, coarse = [], [], None, None
    for request in sorted(requests, key=lambda request: request.tokens[:-1], reverse=True):
        # In this order a prefix follows a text that it begins, whose forward pass serves it too.
        if request.tokens[:-1] != context[: len(request.tokens) - 1]:
            context = request.tokens[:-1]
            exact, coarse = _logprobs(model, context), rounded and _logprobs(rounded, context)
        rows = [position - 1 for position, listed in request.logprobs.items() for _ in listed]
        tokens = [token for listed in request.logprobs.values() for token in listed]
        found = torch.tensor([value for listed in request.logprobs.values() for value in listed.values()])
        differences = ((coarse[rows, tokens].cpu() if rounded else found) - exact[rows, tokens].cpu()).abs()
        errors += [part.mean() for part in differences.split([len(listed) for listed in request.logprobs.values()])]
    return torch.stack(errors)


@torch.inference_mode()
def embeddings(model, prompts):
    """The final state of a decoder's last token, or the mean of an encoder's (in SGLang, its first), at unit length."""
    states = (model.base_model(torch.tensor([prompt], device=model.device)).last_hidden_state[0] for prompt in prompts)
    counted = slice(-1, None) if model.base_model is not model else slice(1 if ENGINE == "sglang" else None)
    pooled = [rows[counted].float().mean(0) for rows in states]
    return torch.nn.functional.normalize(torch.stack(pooled)).cpu()
