"""A Llama in SGLang's own scheduler and graph runners, with the overlap scheduler and mixed batches on."""

import re

import pytest
from random_model import LLAMA3_ROPE
from sglang_engine import CHUNK, assert_matches_transformers, running, start_up_line, texts

from fastbackend.compare.trace import graph_replays
from fastbackend.compare.workloads import Workload

ATTENTION = "fastbackend::paged_attention"
# The Triton kernels that SGLang also launches with FA3 and pages of one token.
ALSO_IN_STOCK = {"write_req_to_token_pool_triton", "compute_position_kernel"}


@pytest.fixture(scope="module")
def llama(checkpoint):
    return checkpoint(rope_parameters=LLAMA3_ROPE)


@pytest.fixture(scope="module")
def engine(llama, cpu_environment):
    with running(llama[0], cpu_environment, spawn=True, enable_mixed_chunk=True) as engine:
        yield engine


def replays(kernels):
    return [[kernel.name for kernel in replay] for replay in graph_replays(kernels)]


def test_says_what_it_took(engine):
    assert start_up_line(engine) == (
        "fastbackend took: attention x2, linear x8, LM head x1, add+RMSNorm x5, RoPE+KV write x2, gate/up+SiLU x2. "
        "Left to stock: nothing."
    )


@pytest.mark.parametrize(("length", "pieces"), [(70, 3), (32, 3), (110, 0)], ids=["padded", "exact", "no graph"])
def test_prefill(engine, llama, length, pieces):
    requests, kernels = engine.call("trace", "score", texts(length, seed=length), [1], True)
    assert len(requests[0].logprobs) == length
    assert_matches_transformers(requests, llama[1])
    assert sum(ATTENTION not in replay for replay in replays(kernels)) == pieces


def test_chunked_prefill_beside_decoding_requests(engine, llama):
    requests = engine.call("score", texts(9, 40, 3 * CHUNK + 21, 17, seed=1), [12, 12, 3, 3], True)
    assert_matches_transformers(requests, llama[1])


def test_radix_cache_hit(engine, llama):
    [text] = texts(200, seed=2)
    engine.call("score", [text[:150]], [1], False)
    requests = engine.call("score", [text, text[:140]], [3, 3], False)
    assert [request.cached_tokens for request in requests] == [128, 128]
    assert_matches_transformers(requests, llama[1])


def test_decode_across_pages_as_the_batch_shrinks(engine, llama):
    """Five requests run without a graph, four and one in a full one, and three and two with padding."""
    requests = engine.call("score", texts(60, 5, 120, 33, 1, seed=3), [30, 25, 20, 15, 10], False)
    assert [len(request.logprobs) for request in requests] == [30, 25, 20, 15, 10]
    assert_matches_transformers(requests, llama[1])


def test_a_decode_graph_has_one_plan_and_eight_kernels_a_layer(engine):
    _, kernels = engine.call("trace", "score", texts(8, seed=4), [4], False)
    steps = [replay for replay in replays(kernels) if ATTENTION in replay]
    assert len(steps) >= 3
    norm = "add_rms_norm_in_place"
    layer = ["gemm", "rope_write_kv", "paged_attention", "gemm", norm, "gemm", "gemm", norm]
    for step in steps:
        names = [name.removeprefix("fastbackend::") for name in step]
        assert names[:2] == ["aten::copy_", "plan_attention"] and names.count("plan_attention") == 1
        assert names[names.index("rms_norm") :][:18] == ["rms_norm", *layer, *layer, "gemm"]


def test_a_timed_run_sees_every_token_arrive(engine):
    workload = Workload(3, (10, 50), (2, 6))
    run = engine.call("run", workload)
    assert [sum(count for _, count in request) for request in run.arrivals] == [new for _, new in workload.lengths()]
    assert all(stamp > 0 for request in run.arrivals for stamp, _ in request)


def test_nothing_that_we_cause_compiles_while_serving(engine):
    """Batches of each power of two that the engine can hold, in prefill and decode, and then a hit in the cache."""
    for requests in 1, 2, 3, 8:
        engine.call("score", texts(*[9] * requests, seed=5 + requests), [2] * requests, False)
    [text] = texts(130, seed=20)
    for length in 65, 130:
        engine.call("score", [text[:length]], [2], False)
    at_start, serving = (
        set(re.findall(r"Triton compiles (\w+)", part)) for part in engine.log.read_text().split("fastbackend took")
    )
    assert at_start >= {"alloc_extend_kernel", "alloc_decode_kernel"}
    assert serving <= ALSO_IN_STOCK
