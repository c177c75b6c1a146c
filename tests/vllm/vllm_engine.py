"""A small worker made of vLLM's own parts: its loader, cache allocation, metadata building and forward context."""

import itertools
import tempfile

import torch
import torch.nn.functional as F
from vllm.config import set_current_vllm_config
from vllm.distributed import (
    ensure_model_parallel_initialized,
    get_pp_group,
    init_distributed_environment,
    parallel_state,
)
from vllm.engine.arg_utils import EngineArgs
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers import rotary_embedding
from vllm.model_executor.model_loader import get_model
from vllm.platforms import current_platform
from vllm.sequence import IntermediateTensors
from vllm.v1.worker.gpu import attn_utils
from vllm.v1.worker.worker_base import WorkerBase

DEVICE = torch.device("cuda:0" if current_platform.is_cuda() else "cpu")
PAGES = 64


def engine_config(model, **options):
    defaults = dict(dtype="float16", max_model_len=128, max_num_seqs=4, block_size=16, enforce_eager=True)
    return EngineArgs(model=str(model), skip_tokenizer_init=True, **defaults | options).create_engine_config()


class Worker(WorkerBase):
    def __init__(self, vllm_config, rank=0, store=None):
        super().__init__(vllm_config, rank, rank, store or f"file://{tempfile.mkdtemp()}/store")
        self.layers = vllm_config.compilation_config.static_forward_context

    def load_model(self):
        with set_current_vllm_config(self.vllm_config):
            ranks, stages = self.parallel_config.world_size, self.parallel_config.pipeline_parallel_size
            init_distributed_environment(ranks, self.rank, self.distributed_init_method, self.rank, backend="gloo")
            if self.model_config.is_moe and parallel_state._EP is None:  # An earlier, dense model made the groups.
                parallel_state.destroy_model_parallel()
            ensure_model_parallel_initialized(ranks // stages, stages)
            self.model = get_model(vllm_config=self.vllm_config)
            self.prepare_model(self.model)

    def prepare_model(self, model):
        """Where vLLM adds LoRA and EAGLE-3's taps: after the weights, and before the plugin sees the model."""

    def get_model(self):
        return self.model

    def get_draft_model(self):
        return None

    def allocate_cache(self):
        config = self.vllm_config
        config.cache_config.num_gpu_blocks_override = PAGES
        with set_current_vllm_config(config):
            if hasattr(attn_utils, "get_kv_cache_spec"):
                from vllm.v1.core.kv_cache_utils import get_kv_cache_configs

                [self.cache] = get_kv_cache_configs(config, [attn_utils.get_kv_cache_spec(config)], [2**30])
                self.groups, _, sizes = attn_utils.init_attn_backend(self.cache, config, DEVICE)
                caches = attn_utils.init_kv_cache(
                    [], self.layers, self.cache, self.groups, DEVICE, "auto", sizes, config
                )
            else:
                from vllm.v1.attention.backends.utils import resolve_kv_cache_layout
                from vllm.v1.core.kv_cache_config_builder import get_kv_cache_config_builder
                from vllm.v1.core.kv_cache_planning import get_kv_cache_groups_from_builder

                layers = attn_utils.get_kv_cache_layer_configs(config)
                layout = resolve_kv_cache_layout(config, [self.get_supported_kv_cache_layouts()], list(layers.values()))
                self.set_kv_cache_layout(layout.name, 1)
                builder = get_kv_cache_config_builder(config)
                groups = get_kv_cache_groups_from_builder(builder, config, layers)
                self.cache = builder.get_kv_cache_config_from_groups(config, groups, num_blocks=PAGES)
                self.groups, _, sizes = attn_utils.init_attn_backend(self.cache, config, DEVICE)
                caches = attn_utils.init_kv_cache(
                    self.layers, self.cache, DEVICE, sizes, config, attn_groups=itertools.chain(*self.groups)
                )
        for cache in caches.values():
            cache.fill_(torch.nan if cache.is_floating_point() else 255)
        self.page_size = sizes[0]
        # Each request of each group gets scattered pages of its own; page 0 is vLLM's padding.
        pages = torch.randperm(PAGES - 1, generator=torch.Generator().manual_seed(0)).int() + 1
        self.tables = pages[: len(sizes) * 4 * 5].view(len(sizes), 4, 5).to(DEVICE)

    @torch.inference_mode()
    def profile(self, tokens=16):
        zeros = torch.zeros(tokens, dtype=torch.int64, device=DEVICE)
        with set_forward_context(None, self.vllm_config, num_tokens=tokens):
            return self.run_stage(zeros, zeros.clone())

    def run_stage(self, ids, positions):
        """The hidden states, or None on all but the last stage of a pipeline."""
        stages = get_pp_group()
        received = None if stages.is_first_rank else IntermediateTensors(stages.recv_tensor_dict())
        output = self.model(input_ids=ids, positions=positions, intermediate_tensors=received)
        if not stages.is_last_rank:
            return stages.send_tensor_dict(output.tensors)
        hidden, self.taps = output if isinstance(output, tuple) else (output, [])
        return hidden

    def prepare(self, spans, padding=0, full_graph=False, causal=True):
        """Metadata and slots by layer, and positions, for a batch padded as for a piecewise or a full CUDA graph."""
        places = [(request, position) for request, span in enumerate(spans) for position in range(*span)]
        requests, positions = torch.tensor(places, device=DEVICE).T
        pages = self.tables[:, requests, positions // self.page_size].long()
        slots = F.pad(pages * self.page_size + positions % self.page_size, (0, padding), value=-1)
        spans = [*spans, (0, 0)] if full_graph else spans
        starts = torch.tensor([0, *itertools.accumulate(end - begin for begin, end in spans)], dtype=torch.int32)
        metadata = attn_utils.build_attn_metadata(
            self.groups,
            num_reqs=len(spans),
            num_tokens=len(places) + padding * full_graph,
            query_start_loc_gpu=starts.to(DEVICE),
            query_start_loc_cpu=starts,
            max_query_len=int(starts.diff().max()),
            seq_lens=torch.tensor([end for _, end in spans], dtype=torch.int32, device=DEVICE),
            max_seq_len=128,
            block_tables=self.tables,
            slot_mappings=slots,
            kv_cache_config=self.cache,
            causal=causal,
        )
        slots = attn_utils.build_slot_mappings_by_layer(slots, self.cache)
        return metadata, slots, F.pad(positions, (0, padding)).contiguous()

    @torch.inference_mode()
    def step(self, texts, spans, **padding):
        """Logits for the tokens `texts[r][begin:end]` of each span."""
        ids = [token for text, (begin, end) in zip(texts, spans, strict=True) for token in text[begin:end]]
        metadata, slots, positions = self.prepare(spans, **padding)
        padded = F.pad(torch.tensor(ids, device=DEVICE), (0, len(positions) - len(ids)))
        with set_forward_context(metadata, self.vllm_config, num_tokens=len(positions), slot_mapping=slots):
            hidden = self.run_stage(padded, positions)
        return None if hidden is None else self.model.compute_logits(hidden[: len(ids)]).float().cpu()


def start(model, prepare=None, **options):
    rotary_embedding._ROPE_DICT.clear()  # A table left by an earlier model would change the key of the compile cache.
    worker = Worker(engine_config(model, **options))
    worker.prepare_model = prepare or worker.prepare_model
    worker.load_model()
    return worker


TEXTS = torch.randint(1, 256, (3, 70), generator=torch.Generator().manual_seed(1))
# Prefill, a chunk beside a new request, mixed decode, and verification of three draft tokens.
STEPS = [
    ([(0, 37), (0, 5)], {}),
    ([(37, 60), (5, 6), (0, 18)], dict(padding=6)),
    ([(60, 61), (6, 7), (18, 19)], dict(padding=1, full_graph=True)),
    ([(61, 64), (7, 10), (19, 22)], dict(padding=3, full_graph=True)),
]


def logits_of(worker):
    """A row for each token of `STEPS`, or None on all but the last stage of a pipeline."""
    worker.profile()
    worker.allocate_cache()
    logits = [worker.step(TEXTS[: len(spans)].tolist(), spans, **options) for spans, options in STEPS]
    return None if logits[0] is None else torch.cat(logits)


def assert_close(logits, wanted, dtype, rounding=None):
    """FP8 is allowed a root mean square error of `rounding` times the logits' spread, in each row."""
    if rounding:
        assert (logits - wanted).square().mean(-1).sqrt().max() < rounding * wanted.std()
    else:
        torch.testing.assert_close(logits, wanted, rtol=0, atol=30 * torch.finfo(dtype).eps * wanted.std().item())


def assert_matches_transformers(worker, reference, rounding=None):
    with torch.inference_mode():
        expected = reference(TEXTS).logits
    rows = [expected[request, begin:end] for spans, _ in STEPS for request, (begin, end) in enumerate(spans)]
    assert_close(logits_of(worker), torch.cat(rows), worker.model_config.dtype, rounding)
