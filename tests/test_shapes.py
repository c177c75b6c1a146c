"""The shapes that `tune` and `bench` take from a model's config. The figures are those of the published checkpoints."""

import json

import pytest
import torch
from safetensors.torch import save_file

from fastbackend.bench.checkpoint import stored_format
from fastbackend.bench.shapes import layer_shapes


def sizes(hidden, heads, kv_heads, width, vocabulary, **others):
    names = "hidden_size", "num_attention_heads", "num_key_value_heads", "intermediate_size", "vocab_size"
    return dict(zip(names, (hidden, heads, kv_heads, width, vocabulary), strict=True), num_hidden_layers=4) | others


GEMMA3_12B = dict(model_type="gemma3", text_config=sizes(3840, 16, 8, 15360, 262208, model_type="gemma3_text"))
DELTA_NET = dict(linear_num_key_heads=16, linear_num_value_heads=32, linear_key_head_dim=128, linear_value_head_dim=128)
QWEN3_5_9B = dict(model_type="qwen3_5", text_config=sizes(4096, 16, 4, 12288, 248320, head_dim=256, **DELTA_NET))
QWEN3_30B = sizes(2048, 32, 4, 6144, 151936, model_type="qwen3_moe", head_dim=128, moe_intermediate_size=768)
PHI4 = sizes(5120, 40, 10, 17920, 100352, model_type="phi3")
CASES = {
    "a head size left to its default": (
        GEMMA3_12B, 1,
        "qkv=8192x3840 o=3840x4096 gate_up=30720x3840 down=3840x15360 lm_head=262208x3840 "
        "gate_up_fused=30720x3840:gated",
    ),
    "an output gate and a recurrent mixer, with KV heads replicated": (
        QWEN3_5_9B, 8,
        "in_qkvz=1536x4096 in_ba=8x4096 out=4096x512 qkv=1536x4096 o=4096x512 gate_up=3072x4096 down=4096x1536 "
        "lm_head=31040x4096 gate_up_fused=3072x4096:gated",
    ),
    "experts and no MLP": (QWEN3_30B, 1, "qkv=5120x2048 o=2048x4096 lm_head=151936x2048"),
    "stored fused": (
        PHI4, 2,
        "qkv=3840x5120 o=5120x2560 gate_up=17920x5120 down=5120x8960 lm_head=50176x5120 gate_up_fused=17920x5120:gated",
    ),
}  # fmt: skip


@pytest.fixture
def shapes(tmp_path):
    def shapes(config, tp=1, encoding="utf-8"):
        (tmp_path / "config.json").write_text(config if isinstance(config, str) else json.dumps(config), encoding)
        return {name: str(shape) for name, shape in layer_shapes(str(tmp_path), tp).items()}

    return shapes


@pytest.mark.parametrize(("config", "tp", "expected"), CASES.values(), ids=CASES)
def test_shapes_are_the_models(shapes, config, tp, expected):
    assert shapes(config, tp) == dict(pair.split("=") for pair in expected.split())


def test_quantization_and_a_byte_order_mark_change_nothing(shapes):
    assert layer_shapes("qwen3-8b-fp8") == layer_shapes("qwen3-8b")
    assert shapes(PHI4, encoding="utf-8-sig") == shapes(PHI4)


def test_layers_that_differ_give_a_shape_each(shapes):
    found = shapes(
        sizes(64, 4, 2, 96, 128, model_type="qwen2_moe", mlp_only_layers=[0], shared_expert_intermediate_size=32)
    )
    assert (found["gate_up"], found["gate_up_2"], found["down_2"]) == ("192x64", "64x64", "64x32")


def test_a_type_that_transformers_lacks_is_read_as_a_llama_and_says_so(shapes):
    with pytest.warns(UserWarning, match="no model of type 'ours', so .* is read as a Llama"):
        assert shapes(sizes(64, 4, 2, 96, 128, model_type="ours"))["qkv"] == "128x64"


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (PHI4 | {"hidden_size": "wide"}, "hidden_size must be a whole number"),
        (PHI4 | {"num_hidden_layers": 2**70}, "num_hidden_layers must be at most 4096"),
        (PHI4 | {"vocab_size": 2**70}, "Transformers cannot build this model"),
        (PHI4 | {"hidden_act": "none such"}, "Transformers cannot build this model: .*none such"),
        ("[" * 100_000, "is not JSON"),
        ({"model_type": "resnet"}, "ResNetModel is not a language model"),
        ("[]", "must hold a JSON object"),
    ],
    ids=lambda value: str(value)[-24:],
)
def test_a_bad_config_is_refused_by_its_cause(shapes, config, message):
    with pytest.raises(ValueError, match=message):
        shapes(config)


def test_headers_show_an_output_gate_and_invent_no_mlp(tmp_path):
    def save(gate):
        matrices = {"q_proj": (64, 8), "k_proj": (16, 8), "o_proj": (8, 32), gate: (24, 8), "embed_tokens": (64, 8)}
        save_file(
            {f"model.{name}.weight": torch.empty(size) for name, size in matrices.items()}, tmp_path / "0.safetensors"
        )
        return str(tmp_path)

    assert [str(layer_shapes(save("gate_proj"))[name]) for name in ("qkv", "o")] == ["96x8", "8x32"]
    with pytest.raises(ValueError, match="one shape of gate_proj"):
        layer_shapes(save("experts.0.gate_proj"))


def compressed(inputs=None, **weights):
    group = {"weights": weights, "input_activations": inputs}
    return {"quant_method": "compressed-tensors", "config_groups": {"group_0": group}}


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        (None, ("bf16", None)),
        ({"quant_method": "mxfp4"}, ("bf16", None)),
        ({"quant_method": "fp8"}, ("fp8", None)),
        ({"quant_method": "fp8", "weight_block_size": [128, 128]}, ("fp8-block", None)),
        ({"quant_method": "awq", "bits": 4, "group_size": 64, "zero_point": True}, ("int4-zeros", 64)),
        ({"quant_method": "gptq", "bits": 4, "group_size": -1, "sym": True}, ("int4", -1)),
        ({"quant_method": "gptq", "bits": 4, "group_size": 32, "sym": False}, ("int4-zeros", 32)),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4"}, ("fp4", 16)),
        (compressed(type="int", num_bits=4, group_size=128, symmetric=False), ("int4-zeros", 128)),
        (compressed(type="int", num_bits=4, group_size=None, strategy="channel"), ("int4", -1)),
        (compressed(type="float", num_bits=4, group_size=32), ("fp4", 32)),
        (compressed({"num_bits": 8}, type="float", num_bits=8, strategy="block"), ("fp8-block", None)),
    ],
    ids=lambda value: str(value)[-24:],
)
def test_the_format_is_the_checkpoints(tmp_path, config, expected):
    for settings in {"quantization_config": config}, {"text_config": {"quantization_config": config}}:
        (tmp_path / "config.json").write_text(json.dumps(settings))
        assert stored_format(str(tmp_path)) == expected


def test_modelopt_may_keep_its_config_apart(tmp_path):
    (tmp_path / "config.json").write_text("{}")
    (tmp_path / "hf_quant_config.json").write_text(json.dumps({"quantization": {"quant_algo": "FP8"}}))
    assert stored_format(str(tmp_path)).weights == "fp8"


@pytest.mark.parametrize(
    "config", [{"quant_method": "gptq", "bits": 8}, {"quant_method": "awq", "bits": 4, "group_size": "wide"}, "awq"]
)
def test_another_quantization_is_read_as_bf16_and_says_so(tmp_path, config):
    (tmp_path / "config.json").write_text(json.dumps({"quantization_config": config}))
    with pytest.warns(UserWarning, match="so it is read as bf16"):
        assert stored_format(str(tmp_path)).weights == "bf16"
