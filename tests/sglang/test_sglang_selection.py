"""When the plugin acts, what it leaves to stock code, and what it refuses."""

import json
import pickle
from argparse import ArgumentParser
from types import SimpleNamespace

import pytest
import sglang
import torch
from sglang.srt.arg_groups.overrides import resolved_view
from sglang.srt.layers.attention.attention_registry import ATTENTION_BACKENDS
from sglang.srt.layers.attention.base_attn_backend import AttentionBackend
from sglang.srt.layers.radix_attention import AttentionType, RadixAttention
from sglang.srt.plugins import load_plugins
from sglang.srt.server_args import ServerArgs

from fastbackend.doctor import installation
from fastbackend.engines.parts import PARTS
from fastbackend.engines.sglang import OBJECTIONS, arguments, listings
from fastbackend.engines.sglang.refusals import refuse_encoder, refuse_model, refuse_settings, refuse_trees
from fastbackend.engines.sglang.speculation import Speculation


@pytest.fixture(scope="module")
def model(checkpoint):
    return str(checkpoint()[0])


@pytest.fixture
def resolve(model, monkeypatch):
    """Returns the arguments as a scheduler receives them."""
    load_plugins()
    monkeypatch.setattr(arguments, "capability", lambda *_: (9, 0))
    monkeypatch.delenv("FASTBACKEND_DISABLE", raising=False)
    monkeypatch.delenv("FASTBACKEND_EXPERIMENTAL_SM100", raising=False)

    def resolve(**options):
        defaults = dict(attention_backend="fastbackend", device="cpu", cuda_graph_backend_prefill="disabled")
        given = ServerArgs(model_path=model, **defaults | options)
        getattr(given, "resolve_once", lambda: None)()
        return pickle.loads(pickle.dumps(given))

    return resolve


def backend_and_page_size(given):
    return resolved_view(given).attention_backend, resolved_view(given).page_size


def test_the_command_line_takes_our_name(resolve):
    parser = ArgumentParser()
    ServerArgs.add_cli_args(parser)
    assert parser.parse_args(["--model-path", "x", "--attention-backend", "fastbackend"]).attention_backend


def test_doctor_shows_the_version_and_the_registration(monkeypatch):
    def findings():
        return [(found.status, found.detail) for found in installation.engines() if found.subject == "SGLang"]

    monkeypatch.delenv("SGLANG_PLUGINS", raising=False)
    assert findings() == [("ok", f"{sglang.__version__}, and the plugin is registered")]
    monkeypatch.setenv("SGLANG_PLUGINS", "another")
    [(status, detail)] = findings()
    assert status == "ERROR" and "SGLANG_PLUGINS does not list fastbackend" in detail


def test_page_size_is_ours_unless_given(resolve):
    assert backend_and_page_size(resolve()) == ("fastbackend", 64)
    assert backend_and_page_size(resolve(page_size=16)) == ("fastbackend", 16)


def test_naming_us_for_both_phases_chooses_us(resolve):
    phases = dict(prefill_attention_backend="fastbackend", decode_attention_backend="fastbackend")
    assert backend_and_page_size(resolve(attention_backend=None, **phases)) == ("fastbackend", 64)


def test_a_stock_engine_is_untouched(resolve, monkeypatch):
    monkeypatch.setenv("FASTBACKEND_DISABLE", "not read")
    stock = resolve(attention_backend="torch_native")
    assert backend_and_page_size(stock) == ("torch_native", 1)
    assert not hasattr(stock, OBJECTIONS)


@pytest.mark.parametrize(
    ("capability", "reason"),
    [(None, "no NVIDIA GPU"), ((8, 0), "compute capability 8.0"), ((10, 0), "FASTBACKEND_EXPERIMENTAL_SM100=1")],
)
def test_other_chips_get_the_stock_defaults(resolve, monkeypatch, capability, reason):
    monkeypatch.setattr(arguments, "capability", lambda *_: capability)
    given = resolve()
    assert backend_and_page_size(given) == backend_and_page_size(resolve(attention_backend=None))
    assert all(reason in getattr(given, OBJECTIONS)[part] for part in PARTS)


def test_blackwell_is_taken_on_request(resolve, monkeypatch):
    monkeypatch.setattr(arguments, "capability", lambda *_: (10, 0))
    monkeypatch.setenv("FASTBACKEND_EXPERIMENTAL_SM100", "1")
    assert not any(getattr(resolve(), OBJECTIONS).values())  # The experts are judged as the model loads.


def test_offloaded_weights_keep_stock_linear_layers(resolve):
    attention, linear, fusion, _ = getattr(resolve(cpu_offload_gb=1), OBJECTIONS).values()
    assert attention is None and linear == fusion == "weights are offloaded"


@pytest.mark.parametrize(
    ("options", "flag"),
    [
        (dict(page_size=1), "--page-size"),
        (dict(page_size=48, chunked_prefill_size=96), "--page-size"),
        (dict(decode_attention_backend="triton"), "--decode-attention-backend"),
        (dict(kv_cache_dtype="fp8_e5m2"), "--kv-cache-dtype"),
        (dict(enable_torch_compile=True), "--enable-torch-compile"),
        (dict(cuda_graph_backend_prefill="full"), "--cuda-graph-backend-prefill"),
    ],
)
def test_unserved_setting_is_refused_by_its_flag(resolve, options, flag):
    with pytest.raises(ValueError, match=f"fastbackend cannot .*{flag}"):
        resolve(**options)


def test_unserved_mode_that_a_cpu_cannot_start_is_refused_too(resolve):
    assert hasattr(resolve(), "dcp_size")
    with pytest.raises(ValueError, match="cannot serve --dcp-size: drop that flag"):
        refuse_settings(SimpleNamespace(dcp_size=2))


def eagle(model, branches=4):
    sizes = dict(speculative_num_steps=3, speculative_eagle_topk=branches, speculative_num_draft_tokens=4)
    return dict(speculative_algorithm="NEXTN", speculative_draft_model_path=model, **sizes)


def test_trees_pass_sglangs_list_of_backends_and_a_draft_models_get_small_pages(resolve, model):
    assert backend_and_page_size(resolve(**eagle(model))) == ("fastbackend", 16)
    assert backend_and_page_size(resolve(**eagle(model, 1))) == ("fastbackend", 64)
    assert backend_and_page_size(resolve(speculative_algorithm="NGRAM")) == ("fastbackend", 64)
    assert backend_and_page_size(resolve(**eagle(model), speculative_draft_attention_backend="triton"))[1] == 16
    # The list still holds for SGLang's own backends, as the draft model's or as the target's.
    for others in dict(speculative_draft_attention_backend="trtllm_mha"), dict(attention_backend="torch_native"):
        with pytest.raises(ValueError, match=r"only support"):
            resolve(**eagle(model), page_size=16, **others)


@pytest.mark.parametrize(
    ("field", "value", "message"),
    [
        ("speculative_algorithm", "DFLASH", "drafts by DFLASH"),
        ("enable_multi_layer_eagle", True, "with --enable-multi-layer-eagle"),
        ("speculative_adaptive", True, "with --speculative-adaptive"),
        ("pp_size", 2, "with --pp-size"),
        ("page_size", 16, "unset SGLANG_ENABLE_OVERLAP_PLAN_STREAM"),
    ],
)
def test_unserved_kind_of_drafting_is_refused(resolve, monkeypatch, field, value, message):
    assert hasattr(resolve(), field)
    monkeypatch.setenv("SGLANG_ENABLE_OVERLAP_PLAN_STREAM", "1")
    with pytest.raises(ValueError, match=message):
        refuse_settings(SimpleNamespace(**{"speculative_algorithm": "EAGLE", field: value}))


@pytest.mark.parametrize(
    ("tokens", "requests", "capability", "message"),
    [(64, 2047, (10, 0), "topk 1"), (65, 2047, (9, 0), "at most 64"), (64, 2048, (9, 0), "below 2048")],
)
def test_unserved_tree_is_refused(tokens, requests, capability, message):
    def runner(size):
        return SimpleNamespace(is_draft_worker=True, req_to_token_pool=SimpleNamespace(size=size))

    refuse_trees(Speculation(64, 5, 8, False), runner(2047), (9, 0))
    refuse_trees(Speculation(tokens, tokens - 1, 1, False), runner(requests), capability)
    with pytest.raises(ValueError, match=message):
        refuse_trees(Speculation(tokens, 5, 8, False), runner(requests), capability)


@pytest.mark.parametrize("architecture", ["Llama4ForCausalLM", "GptOssForCausalLM"])
def test_a_model_passes_sglangs_list_of_backends(resolve, monkeypatch, architecture):
    """SGLang keeps Llama 4's list only on a GPU."""
    listed = dict(device="cuda", json_model_override_args=json.dumps({"architectures": [architecture]}))
    assert backend_and_page_size(resolve(**listed)) == ("fastbackend", 64)
    monkeypatch.setattr(listings, "_served_models", lambda capability: [])
    with pytest.raises(ValueError, match="SGLang accepts only its own backends"):
        resolve(**listed)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (dict(chunked_prefill_size=-1), "--disable-radix-cache"),
        (dict(disable_radix_cache=True, chunked_prefill_size=128), "--chunked-prefill-size -1"),
    ],
)
def test_an_encoder_needs_whole_prompts(resolve, options, message):
    layer = RadixAttention(4, 64, 1.0, 4, 0, attn_type=AttentionType.ENCODER_ONLY)
    with pytest.raises(ValueError, match=message):
        refuse_encoder(SimpleNamespace(dtype=torch.bfloat16, server_args=resolve(**options)), [layer], (9, 0))


def test_a_release_with_another_backend_contract_keeps_its_own_attention(resolve, monkeypatch):
    monkeypatch.delattr(AttentionBackend, "init_forward_metadata_in_graph")
    given = resolve()
    assert backend_and_page_size(given) == backend_and_page_size(resolve(attention_backend=None))
    attention, *others, _ = getattr(given, OBJECTIONS).values()
    assert "cannot attach" in attention and "init_forward_metadata_in_graph" in attention and others == [None, None]


def test_a_release_without_a_setting_that_we_heed_is_left_alone(resolve, monkeypatch):
    monkeypatch.setattr(arguments, "SETTINGS", (*arguments.SETTINGS, "renamed"))
    given = resolve()
    assert backend_and_page_size(given) == backend_and_page_size(resolve(attention_backend=None))
    assert all("no argument renamed" in getattr(given, OBJECTIONS)[part] for part in PARTS)


def test_chunks_are_refused_on_blackwell():
    layer = RadixAttention(4, 64, 1.0, 4, 0, use_irope=True)
    with pytest.raises(ValueError, match=r"chunks, ranges and trees need compute capability 9\.0"):
        refuse_model(SimpleNamespace(dtype=torch.bfloat16), [layer], (10, 0))


def test_arguments_that_the_plugin_never_saw_stop_the_start(resolve):
    with pytest.raises(ValueError, match="resolved without fastbackend's plugin"):
        ATTENTION_BACKENDS["fastbackend"](SimpleNamespace(server_args=resolve(attention_backend="torch_native")))


def pool(name="MHATokenToKVPool", layout="nhd"):
    return type(name, (), {"kv_cache_layout": layout})()


@pytest.mark.parametrize(
    ("runner", "layer", "message"),
    [
        (dict(dtype=torch.float32), {}, "--dtype"),
        (dict(kv_cache_dtype=torch.float8_e5m2), {}, "--kv-cache-dtype"),
        (
            dict(kv_cache_dtype=torch.float8_e4m3fn),
            dict(head_dim=72),
            "head size must be a multiple of 16.*--kv-cache-dtype",
        ),
        (dict(is_hybrid_swa=True), {}, "--disable-hybrid-swa-memory"),
        (dict(token_to_kv_pool=pool(layout="hnd")), {}, "SGLANG_USE_HND_KVCACHE"),
        (dict(token_to_kv_pool=pool("HybridLinearKVPool")), {}, "HybridLinearKVPool.*FASTBACKEND_DISABLE=attention"),
        (dict(req_to_token_pool=SimpleNamespace(size=20000)), {}, "--max-running-requests"),
        ({}, dict(head_dim=512), "head size is not a multiple of 8 up to 256"),
        ({}, dict(v_head_dim=32), "keys and values differ in size"),
        ({}, dict(attn_type=AttentionType.ENCODER_ONLY), "not causal"),
        ({}, dict(is_cross_attention=True), "is_cross_attention"),
    ],
)
def test_unserved_model_or_pool_is_refused(runner, layer, message):
    plain_runner = dict(dtype=torch.bfloat16, kv_cache_dtype=torch.bfloat16, is_hybrid_swa=False)
    plain_runner |= dict(token_to_kv_pool=pool(), req_to_token_pool=SimpleNamespace(size=8))
    plain_layer = dict(num_heads=4, head_dim=64, scaling=1.0, num_kv_heads=4, layer_id=0)
    refuse_model(SimpleNamespace(**plain_runner), [RadixAttention(**plain_layer)], (9, 0))
    with pytest.raises(ValueError, match=message):
        refuse_model(SimpleNamespace(**plain_runner | runner), [RadixAttention(**plain_layer | layer)], (9, 0))
