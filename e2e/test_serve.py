"""The engine's OpenAI server on SmolLM2, with fastbackend chosen as a user chooses it."""

import re

from chat_server import CAPITALS
from kernel_names import assert_runs_on_our_kernels, ours

from fastbackend.compare.trace import graph_replays


def test_answers_chat_requests(served):
    print(served.answers)
    for country, capital in CAPITALS.items():
        assert capital in served.answers[country]


def test_says_once_what_it_took(served):
    [taken] = re.findall(r"fastbackend took: (.*)\. Left to stock", served.log)
    assert "attention" in taken and "linear" in taken


def test_prefill_and_decode_run_on_our_kernels(served):
    assert_runs_on_our_kernels(served.kernels)
    for name in "plan_entries_kernel", "write_kv_kernel", "rms_norm_kernel":
        assert ours(served.kernels, name), name
    replayed = [kernel for replay in graph_replays(served.kernels) for kernel in replay]
    # Decode replays attention in a graph, and prefill launches it on its own.
    assert 0 < len(ours(replayed, "attention_kernel")) < len(ours(served.kernels, "attention_kernel"))
