"""Speculative decoding in a real `Engine`, with its graph runners and the overlap scheduler."""

import torch
from sglang_engine import CHUNK, assert_matches_transformers, running, texts
from sglang_formats import save_with_eagle

from fastbackend.compare.trace import graph_replays

ATTENTION = "fastbackend::paged_attention"
# Fewer and smaller graphs than the other engines have, since each is also captured for the draft model.
GRAPHS = dict(disable_hybrid_swa_memory=True, cuda_graph_bs_prefill=[32], cuda_graph_bs_decode=[3])
GRAPHS |= dict(enable_mixed_chunk=True)
# Four requests run without a graph, and then three in a full one and fewer with padding. All cross a page's end.
PROMPTS, NEW_TOKENS = texts(CHUNK + 60, 13, 62, 30, seed=0), [6, 12, 18, 24]


def drafting(algorithm, folder, steps, branches, tokens):
    sizes = dict(speculative_num_steps=steps, speculative_eagle_topk=branches, speculative_num_draft_tokens=tokens)
    return dict(speculative_algorithm=algorithm, speculative_draft_model_path=str(folder), **sizes)


def decode(engine, reference):
    """Returns how many calls of attention each graph held that was replayed."""
    requests, kernels = engine.call("trace", "score", PROMPTS, NEW_TOKENS, False)
    assert [len(request.logprobs) for request in requests] == NEW_TOKENS
    assert len(set(requests[-1].tokens[-NEW_TOKENS[-1] :])) > 12, "any drafter would be right"
    assert_matches_transformers(requests, reference)
    calls = [sum(kernel.name == ATTENTION for kernel in replay) for replay in graph_replays(kernels)]
    return [count for count in calls if count]


def gemma(checkpoint, window, layer_types):
    """With mixed signs in the last norm, since with tied weights it would only repeat the last token."""
    folder, model = checkpoint("gemma3_text", sliding_window=window, layer_types=layer_types)
    model.model.norm.weight.data.copy_(torch.randn(128).half() - 1)
    model.save_pretrained(folder)
    return folder, model


def test_a_model_that_drafts_for_itself_has_every_draft_accepted(checkpoint, cpu_environment):
    """SGLang does not show a draft model the prompt's first token, which windows make up for."""
    folder, reference = gemma(checkpoint, 5, ["sliding_attention"] * 2)
    with running(folder, cpu_environment, **GRAPHS, **drafting("STANDALONE", folder, 3, 1, 4)) as engine:
        # Two steps of the draft model, the target, and the draft model's extend. A round gives four tokens.
        calls = decode(engine, reference)
        assert calls and calls == [4, 2, 2] * (len(calls) // 3)
        for count in 4, 2:  # Without a graph, and in one with padding. The prefill gives one token.
            assert engine.call("acceptance_lengths", PROMPTS[:count], [9] * count) == [9 / 2] * count
        assert engine.log.read_text().count("fastbackend took: attention x2, linear x8") == 2


def test_eagle_trees(checkpoint, cpu_environment):
    folder, reference = checkpoint()
    drafter = save_with_eagle(reference, folder, torch.float16)
    with running(folder, cpu_environment, **GRAPHS, **drafting("EAGLE", drafter, 4, 3, 8)) as engine:
        calls = decode(engine, reference)
        assert "fastbackend took: attention x1, linear x4, add+RMSNorm x1, RoPE+KV write x1" in engine.log.read_text()
        lengths = engine.call("acceptance_lengths", PROMPTS[1:], [21] * 3)
    assert calls and calls == [3, 2, 1] * (len(calls) // 3)
    # A round's first draft needs none of the draft model's steps, so with wrong steps it would give up to two tokens.
    assert sum(lengths) / 3 > 2.3


def test_ngram_trees_with_a_window(checkpoint, cpu_environment):
    folder, reference = gemma(checkpoint, 3, ["sliding_attention", "full_attention"])
    options = dict(speculative_algorithm="NGRAM", speculative_num_draft_tokens=7, speculative_ngram_max_bfs_breadth=2)
    with running(folder, cpu_environment, **GRAPHS, **options) as engine:
        # The second time, the continuations are known.
        first, second = (len(decode(engine, reference)) for _ in range(2))
    assert 2 < second < first / 2
