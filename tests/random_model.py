"""The small models that both engines' tests load."""

import torch

LLAMA3_ROPE = dict(
    rope_type="llama3",
    rope_theta=500.0,
    factor=8.0,
    low_freq_factor=1.0,
    high_freq_factor=4.0,
    original_max_position_embeddings=32,
)
SIZES = dict(hidden_size=128, intermediate_size=192, num_hidden_layers=2, vocab_size=256, head_dim=32)
SIZES |= dict(num_attention_heads=4, num_key_value_heads=2, max_position_embeddings=512)
TOKENS = dict(bos_token_id=0, eos_token_id=0, pad_token_id=0)


def save_random_model(folder, model_type, **changes):
    """Saves a two-layer model with random weights, and returns it in fp32."""
    return save_as(folder, "AutoModelForCausalLM", model_type, **SIZES | TOKENS | changes)


def save_as(folder, auto_class, model_type, **settings):
    import transformers

    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(model_type, **settings)
    model = getattr(transformers, auto_class).from_config(config, attn_implementation="eager").eval()
    for name, weight in model.named_parameters():
        # Large enough that attention is far from uniform, and that every norm weight and bias matters.
        noise = torch.randn_like(weight) * (0.1 if weight.dim() == 2 else 0.3)
        weight.data = (noise + weight.data * ("norm" in name)).half().float()
    model.save_pretrained(folder)
    return model
