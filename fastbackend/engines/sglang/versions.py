"""What we need of an SGLang release, and what only some releases have. No version number is read."""

from typing import Any

# The arguments that decide which parts an engine gets.
SETTINGS = (
    "device",
    "base_gpu_id",
    "page_size",
    "kv_cache_dtype",
    "cuda_graph_config",
    "speculative_algorithm",
    "enable_deterministic_inference",
    "rl_on_policy_target",
    "cpu_offload_gb",
    "offload_group_size",
)

# The calls that our backend is built around. SGLang would skip an override that has lost its meaning without a word.
ATTENTION_HOOKS = (
    "fastbackend.engines.sglang.backend",
    "sglang.srt.arg_groups.overrides:resolved_view",
    "sglang.srt.layers.attention.base_attn_backend:AttentionBackend.init_forward_metadata_out_graph",
    "sglang.srt.layers.attention.base_attn_backend:AttentionBackend.init_forward_metadata_in_graph",
    "sglang.srt.layers.attention.base_attn_backend:AttentionBackend.init_cuda_graph_state",
    "sglang.srt.layers.attention.base_attn_backend:AttentionBackend.get_cuda_graph_seq_len_fill_value",
)

# What speculative decoding needs beside those.
SPECULATION_HOOKS = (
    "sglang.srt.layers.attention.base_attn_backend:AttentionBackend.verify_mask",
    "sglang.srt.speculative.draft_utils:DraftBackendFactory.create_decode_backend",
    "sglang.srt.speculative.draft_utils:DraftBackendFactory.create_draft_extend_backend",
)

# The layers that no part looks at, by the names of their classes.
UNSERVED_LAYERS = {
    "recurrent mixer": [
        "RadixLinearAttention",
        "MambaMixer1",
        "MambaMixer2",
        "Lfm2ShortConv",
        "Lfm2MoeShortConv",
        "Lfm3ShortConv",
    ],
}

# Modes that our attention cannot serve, each with the value that leaves it off. No release has all of them.
UNSERVED_MODES = {
    "dllm_algorithm": None,
    "enable_torch_compile": False,
    "enable_dp_attention": False,
    "attn_dp_size": 1,
    "attn_cp_size": 1,
    "dcp_size": 1,
    "enable_prefill_cp": False,
    "enable_kv_cache_sharding": False,
    "enable_two_batch_overlap": False,
    "enable_pdmux": False,
    "enable_unified_memory": False,
    "enable_page_major_kv_layout": False,
    "prefill_only_disable_kv_cache": False,
    "training_free_loop": None,
}

# The same, of those that matter only with speculative decoding.
UNSERVED_WITH_DRAFTS = {"enable_multi_layer_eagle": False, "speculative_adaptive": False, "pp_size": 1}

# The attributes of an attention layer that ask for more than our kernel does, each with its plain value.
PLAIN_ATTENTION = {
    "is_cross_attention": False,
    "pos_encoding_mode": "NONE",
    "logit_capping_method": "tanh",
    "xai_temperature_len": -1,
    "out_dtype": None,
    "window_anchor_at_start": False,
}

# The functions that tell a model to launch a fused kernel of SGLang's in place of calling its norms or its RoPE.
SHORTCUTS = ("can_use_fused_inplace_qknorm", "enable_fused_set_kv_buffer")

# The attributes that do the same, each with the value that leaves it off.
PLAIN_SETTINGS: dict[str, Any] = dict.fromkeys(
    ("use_fused_qk_norm_rope", "use_table_qk_norm_rope", "use_prefill_qk_norm_rope"), False
)
# These hold a layer's real norms and its collectives. Without them, a trace of the layer ends before it calls any.
PLAIN_SETTINGS |= dict.fromkeys(("layer_communicator", "attn_boundary", "ffn_boundary"))

# Of those layers, the ones that hand each norm's output to attention or the MLP and to nothing else.
PLAIN_LAYERS = (
    "sglang.srt.models.llama.LlamaDecoderLayer.forward",
    "sglang.srt.models.qwen2.Qwen2DecoderLayer.forward",
    "sglang.srt.models.qwen3.Qwen3DecoderLayer.forward",
)
# Likewise, for the norm before attention in a layer with experts.
PLAIN_MIXTURES = (
    "sglang.srt.models.mixtral.MixtralDecoderLayer.forward",
    "sglang.srt.models.qwen2_moe.Qwen2MoeDecoderLayer.forward",
    "sglang.srt.models.qwen3_moe.Qwen3MoeDecoderLayer.forward",
)


_EXPORTS = ("remote_instance_weight_loader_start_seed_via_transfer_engine",)

# Modules whose weights some of SGLang's models multiply by themselves.
READ_DIRECTLY = ("in_proj_qkvz", "in_proj_ba", "shared_experts", "kv_b_proj", "wo_a")


class BackendTraits:
    """What only later releases ask of a backend."""

    requires_eager_metadata = True  # How much of the page table is copied depends on lengths that the host holds.
    extend_dummy_seqs_capped_by_req_pool = True


def resolved(arguments: Any) -> Any:
    """The arguments with their defaults filled in, which SGLang keeps apart from what the user gave."""
    from sglang.srt.arg_groups.overrides import resolved_view

    return resolved_view(arguments)


def first_flag(settings: Any, modes: dict[str, Any]) -> str | None:
    """The first that is set. `modes` has the value that leaves each off, and a release may lack any of them."""
    fields = (field for field, off in modes.items() if getattr(settings, field, off) not in (off, None))
    return next((f"--{field.replace('_', '-')}" for field in fields), None)


def model_checks(arguments: Any) -> tuple[Any, str]:
    """The owner and name of the step that checks the arguments against the model's architecture."""
    try:
        from sglang.srt.arg_groups import model_hook
    except ImportError:
        return type(arguments), "_handle_model_specific_adjustments"
    return model_hook, "handle_model_specific_adjustments"


def architecture(arguments: Any) -> str:
    owner, _ = model_checks(arguments)
    config = (getattr(owner, "model_config_of", None) or owner.get_model_config)(arguments)
    return str(config.hf_config.architectures[0])


def plans_on_a_stream() -> bool:
    from sglang.srt.environ import envs

    switch = getattr(envs, "SGLANG_ENABLE_OVERLAP_PLAN_STREAM", None)
    return switch is not None and switch.get()


def has_bidirectional_spans(batch: Any) -> bool:
    return bool(getattr(batch, "bidir_blocks", None))


def gathers_inside_linear_layers(settings: Any) -> bool:
    return getattr(settings, "enable_layernorm_sp", False)


def scatters_the_stream(settings: Any) -> bool:
    return any(getattr(settings, name, None) for name in ("moe_dense_tp_size", "enable_attn_tp_input_scattered"))


def packing_setting_objection(settings: Any) -> str | None:
    exported = any(getattr(settings, name, None) for name in _EXPORTS)
    if exported or getattr(settings, "weight_cache_mode", "off") != "off":
        return "the weights are shared with another process"
    if getattr(settings, "torchao_config", None):
        return "torchao quantizes the weights"
    return "sequence parallelism reads the weights directly" if gathers_inside_linear_layers(settings) else None


def declared_reader(norm: Any) -> Any:
    """The linear layer for which SGLang may round this norm's output. Earlier releases name it in each call."""
    return vars(norm).get("_quant_linear")


def rope_inside(layer: Any, dtype: Any) -> Any:
    """The RoPE that an attention layer applies itself when it is given `positions`, if it then keeps `dtype`."""
    return getattr(layer, "rotary_emb", None) if getattr(layer, "rope_output_dtype", None) in (None, dtype) else None


def wants_fp32_logits(logits_processor: Any) -> bool:
    return logits_processor.use_fp32_lm_head or getattr(logits_processor, "use_fp32_lm_head_output", False)


def first_position(rope: Any) -> int:
    return getattr(rope, "position_start", 0)
