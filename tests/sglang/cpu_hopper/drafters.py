"""Lets SGLang's speculative decoding run on the CPU as it does on a GPU: in graphs, under the overlap scheduler."""

import sys
from contextlib import ExitStack
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import torch

_KERNELS = "sglang.kernels.ops.speculative"
# Imported only to list their classes.
_CUDA_BACKENDS = {
    "dsa_backend": "DeepseekSparseAttnBackend",
    "deepseek_v4_backend": "DeepseekV4AttnBackend",
    "flashmla_backend": "FlashMLABackend",
    "flashattention_backend": "FlashAttentionBackend",
}


def keep_overlap():
    from sglang.srt.arg_groups import speculative_hook

    speculative_hook._disable_overlap_schedule_for_cpu = lambda arguments: None


def allow_drafts():
    torch.compiler.set_stance("force_eager")
    torch.Tensor.record_stream = lambda tensor, stream: None
    kernels = SimpleNamespace(reconstruct_indices_from_tree_mask=link_tree)
    sys.modules["sgl_kernel.speculative"] = kernels
    from sglang.srt.model_executor.forward_batch_info import ForwardMode
    from sglang.srt.model_executor.model_runner import ModelRunner
    from sglang.srt.speculative import eagle_worker_v2, ngram_worker

    ForwardMode.is_cpu_graph = ForwardMode.is_cuda_graph
    ngram_worker.NgramCorpus = Corpus
    # For Intel's GPUs, SGLang has in Triton what it otherwise has in CUDA.
    for name in "sglang.srt.speculative.eagle_utils", f"{_KERNELS}.spec_tree", f"{_KERNELS}.cache_locs":
        sys.modules[name]._is_xpu = True

    stock_capture = eagle_worker_v2.EagleDraftWorker._capture_cuda_graphs
    stock_capture_prefill = ModelRunner.init_prefill_cuda_graph

    def capture_prefill(runner, **options):
        with patch.object(runner, "device", torch.device("cpu")):
            return stock_capture_prefill(runner, **options)

    def capture_as_on_cuda(worker):
        from sglang.srt.layers import attention

        with ExitStack() as stack:
            for module, name in _CUDA_BACKENDS.items():
                sys.modules.setdefault(f"{attention.__name__}.{module}", SimpleNamespace(**{name: type(name, (), {})}))
            stack.enter_context(patch.object(worker, "target_worker", OnCuda(worker.target_worker)))
            stack.enter_context(patch.object(eagle_worker_v2, "get_available_gpu_memory", lambda *_: 80.0))
            stack.enter_context(patch.object(eagle_worker_v2, "_is_cuda", True))
            # On CUDA a Triton kernel picks a chain's tokens, and a graph here would not record it.
            draft = patch.object(eagle_worker_v2, "_is_cuda", False)(worker.draft_forward)
            stack.enter_context(patch.object(worker, "draft_forward", draft))
            stock_capture(worker)

    eagle_worker_v2.EagleDraftWorker._capture_cuda_graphs = capture_as_on_cuda
    ModelRunner.init_prefill_cuda_graph = capture_prefill


class OnCuda:
    device = "cuda"

    def __init__(self, worker):
        self._worker = worker

    def __getattr__(self, name):
        return getattr(self._worker, name)


def link_tree(mask, seq_lens, positions, index, first_child, next_sibling, requests, size):
    from sglang.srt.speculative.ngram_worker import _derive_tree_links

    positions.copy_((mask.view(requests, size, size).sum(-1) - 1 + seq_lens[:, None]).flatten())
    index.copy_(torch.arange(requests * size).view(requests, size))
    for links, found in zip((first_child, next_sibling), _derive_tree_links(mask.numpy(), requests, size), strict=True):
        links.copy_(found)


class Corpus:
    """For SGLang's trie, which would have to be compiled. Of siblings, the last gets the token known to follow."""

    TREES = [0, 0, 0, 1, 2, 2, 5], [0, 0, 1, 1, 2, 3, 3]  # each node's parent

    def __init__(self, **settings):
        self._next = {}

    def batch_put(self, texts):
        for text in texts:
            self._next |= {tuple(text[at - 2 : at]): text[at] for at in range(2, len(text))}

    def batch_get(self, requests, texts, lengths):
        trees = [self._tree(text, self.TREES[length % 2]) for text, length in zip(texts, lengths, strict=True)]
        return tuple(np.array(part, dtype=np.int64).flatten() for part in zip(*trees, strict=True))

    def _tree(self, text, parents):
        paths, mask = [list(text)], np.eye(len(parents), dtype=bool)
        for node, parent in list(enumerate(parents))[1:]:
            mask[node] |= mask[parent]
            wrong_by = node if parent in parents[node + 1 :] else 0
            paths.append([*paths[parent], (self._next.get(tuple(paths[parent][-2:]), 0) + wrong_by) % 256])
        return [path[-1] for path in paths], mask

    def synchronize(self):
        pass

    reset = synchronize

    def erase_match_state(self, requests):
        pass
