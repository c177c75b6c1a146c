"""The batches that each small engine scores, with a trace of the kernels that it ran for them."""

from contextlib import closing
from itertools import accumulate
from typing import NamedTuple

import in_engine
from environment import ENGINE, ENGINE_ARGUMENTS, TIMEOUT, this_folder_on_the_path

from fastbackend.compare.accuracy import Scored, sample_text
from fastbackend.compare.engine import (
    Engine,
    fixed_cache_arguments,
    sglang_cache_arguments,
    variant_arguments,
    variant_environment,
)
from fastbackend.compare.trace import Kernel, write_profile

STEP_TOKENS = 1280
SHARED_PREFIX = 1100
GROUP_PREFIXES = 1500, 1430

_VLLM_ARGUMENTS = fixed_cache_arguments(0.5) | {
    "max_model_len": 4096,
    "max_num_batched_tokens": STEP_TOKENS,
    "max_num_seqs": 16,
    "cudagraph_capture_sizes": [1, 4, 16, 64],
}
_SGLANG_ARGUMENTS = sglang_cache_arguments(32768) | {
    "context_length": 4096,
    "chunked_prefill_size": STEP_TOKENS,
    "enable_mixed_chunk": True,
    "disable_hybrid_swa_memory": True,
    "max_running_requests": 16,
    "cuda_graph_bs_decode": [1, 4, 16],
    # A step is padded to one of these, unless it would double or is longer, and then runs without a graph.
    "cuda_graph_bs_prefill": [64, 256, 1152],
    "sampling_backend": "pytorch",  # All requests are greedy, and FlashInfer's sampler would have to be compiled.
}
WIDE_BATCHES = {
    "vllm": {"max_num_seqs": 64},
    "sglang": {"max_running_requests": 64, "cuda_graph_bs_decode": [1, 4, 16, 64]},
}[ENGINE]
COMMON_ARGUMENTS = {"vllm": _VLLM_ARGUMENTS, "sglang": _SGLANG_ARGUMENTS}[ENGINE]


class Outcome(NamedTuple):
    requests: list[Scored]
    kernels: list[Kernel]
    acceptance: float | list[float] | None = None  # vLLM's share of drafted tokens, or SGLang's length by request


def _passages(text, lengths):
    return [text[end - length : end] for length, end in zip(lengths, accumulate(lengths), strict=True)]


def _score(engine, prompts, new_tokens, score_prompts=False):
    return Outcome(*engine.call("trace", "score", prompts, new_tokens, score_prompts))


def _score_decode_steps(engine, prompts, new_tokens):
    outcome = _score(engine, prompts, new_tokens)
    for request in outcome.requests:
        del request.logprobs[request.prompt_length]  # this one comes from the prefill
    return outcome


def prefill(engine, text):
    """A ragged batch that fits in one step."""
    return _score(engine, _passages(text, [1031, 150, 65, 17, 3]), [1] * 5, score_prompts=True)


def chunked_prefill(engine, text):
    """Three steps, the last of which also starts the second prompt."""
    return _score(engine, _passages(text[1300:], [2 * STEP_TOKENS + 203, 301]), [1] * 2, score_prompts=True)


def prefix_cache_hit(engine, text):
    """A hit cannot score its prompt, so many requests each give one position."""
    text = text[4400:]
    engine.call("score", [text[:SHARED_PREFIX]], [1], False)
    prompts = [text[: SHARED_PREFIX + 100 + 5 * index] for index in range(128)]
    return _score(engine, prompts, [1] * len(prompts))


def decode(engine, text):
    """Requests end one by one, so the batch passes through every graph size, with and without padding."""
    lengths = [1500, 700, 513, 255, 190, 128, 100, 63, 47, 33, 16, 9]
    return _score_decode_steps(engine, _passages(text[2000:], lengths), range(90, 30, -5))


def groups_that_share_prefixes(engine, text):
    """Two groups of 18 requests, each on its own cached prefix, decode together with four that share nothing."""
    prefixes = _passages(text[700:], GROUP_PREFIXES)
    engine.call("score", prefixes, [1] * len(prefixes), False)
    prompts = [prefixes[index % 2] + text[4000 + 40 * index :][: 1 + 7 * index % 90] for index in range(36)]
    for place, prompt in zip((0, 9, 22, 39), _passages(text[5500:], [600, 130, 40, 5]), strict=True):
        prompts.insert(place, prompt)
    return _score_decode_steps(engine, prompts, [40 + index % 9 for index in range(len(prompts))])


def speculative_decode(engine, text):
    """Prompts repeat a passage, which the model goes on copying, so that drafts are made and mostly accepted."""
    prompts = [passage * 2 + passage[:20] for passage in _passages(text, [500, 230, 150, 120, 110])]
    return _score_decode_steps(engine, prompts, [160, 80, 70, 60, 50])


def alone_and_among_others(engine, text):
    """The first request runs alone, and the last is the same again, where its neighbours make a step end inside it."""
    *others, prompt = _passages(text, [900, 40, 7, 700])
    alone = engine.call("score", [prompt], [40], True)
    together = _score(engine, [*others, prompt], [10, 25, 60, 40], score_prompts=True)
    return together._replace(requests=alone + together.requests)


def drafted_decode(engine, text):
    outcome = _score_decode_steps(engine, _passages(text, [900, 513, 300, 190, 150]), [120, 80, 70, 60, 50])
    return outcome._replace(acceptance=engine.call("apply", in_engine.acceptance))


def drafts_on_shared_prefixes(engine, text):
    """More requests than run at once, most on one cached prefix. They end one by one, so graphs get padding."""
    prefix = text[700 : 700 + SHARED_PREFIX]
    engine.call("score", [prefix], [1], False)
    prompts = [prefix + text[4000 + 40 * index :][: 1 + 7 * index % 90] for index in range(20)]
    prompts += _passages(text[5500:], [600, 130, 40, 5])
    new_tokens = [60 + 3 * index for index in range(len(prompts))]
    outcome = _score_decode_steps(engine, prompts, new_tokens)
    return outcome._replace(acceptance=engine.call("acceptance_lengths", prompts, new_tokens))


def after_reloading(engine, text):
    """The engine serves other weights first, then drops them in its sleep and is given the reference's."""
    engine.call("score", [text[:100]], [8], False)
    engine.call("apply", in_engine.sleep_and_reload)
    return decode(engine, text)


def after_dummy_weights(engine, text):
    """The graphs were captured on dummy weights, in whose place the engine is given the reference's."""
    if ENGINE == "vllm":
        engine.call("apply", in_engine.load_checkpoints_from_now_on)
        return after_reloading(engine, text)
    engine.call("apply", in_engine.update_weights)
    return decode(engine, text)


def after_sleeping(engine, text):
    engine.call("apply", in_engine.sleep_and_wake)
    return decode(engine, text)


def from_offloaded_cache(engine, text):
    """Prompts whose keys and values are by then only in the host's memory."""
    prompts = _passages(text, [SHARED_PREFIX] * 3)
    engine.call("score", prompts, [4] * len(prompts), False)
    engine.call("apply", in_engine.empty_gpu_cache)
    return _score(engine, prompts, [60] * len(prompts))


def embed(engine, text):
    """`requests` are pairs of a prompt and its vector. The first takes two steps."""
    prompts = _passages(text, [STEP_TOKENS + 203, 513, 150, 65, 17, 3, *range(20, 60, 2)])
    method = ("apply", in_engine.embed) if ENGINE == "vllm" else ("embed",)
    vectors, kernels = engine.call("trace", *method, prompts)
    return Outcome(list(zip(prompts, vectors, strict=True)), kernels)


def with_an_image(engine, text):
    """An image's tokens have three different positions each, and shift those of the text after them."""
    before, *afters = _passages(text, [30, 300, 40])
    score = in_engine.score_with_image if ENGINE == "vllm" else in_engine.score_with_processed_image
    return Outcome(*engine.call("trace", "apply", score, before, afters, 40))


PLAIN_SCENARIOS = prefill, chunked_prefill, prefix_cache_hit, decode


def run_scenarios(scenarios, arguments, variables, variant, stem, outcomes):
    """Start an engine, and add each scenario's outcome to `outcomes`. Its log and profiles go next to `stem`."""
    # With its engine core in the caller's process, vLLM forms the same batches on every run.
    environment = variant_environment(variant) | {"VLLM_ENABLE_V1_MULTIPROCESSING": "0", "OMP_NUM_THREADS": "1"}
    environment |= variables | this_folder_on_the_path()
    log = stem.with_name(f"{stem.name}.log")
    arguments = COMMON_ARGUMENTS | arguments | ENGINE_ARGUMENTS | variant_arguments(variant, ENGINE)
    with closing(Engine(arguments, environment, log, TIMEOUT, ENGINE)) as engine:
        text = engine.call("tokenize", sample_text())
        for scenario in scenarios:
            outcomes[scenario] = scenario(engine, text)
            write_profile(outcomes[scenario].kernels, stem.with_name(f"{stem.name}.{scenario.__name__}"))
