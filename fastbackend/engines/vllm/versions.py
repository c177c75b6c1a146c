"""What differs between vLLM's releases."""

from vllm.config import VllmConfig
from vllm.v1.attention.backends import utils


class CacheLayout:
    """Up to 0.28 vLLM asks the backend to lay out the cache. This is the layout that later releases make."""

    @staticmethod
    def get_kv_cache_shape(
        num_blocks: int, block_size: int, num_kv_heads: int, head_size: int, cache_dtype_str: str = "auto"
    ) -> tuple[int, ...]:
        return num_blocks, num_kv_heads, block_size, 2 * head_size

    @staticmethod
    def get_kv_cache_stride_order(include_num_layers_dimension: bool = False) -> tuple[int, ...]:
        """The dimensions from outermost to innermost. The kernels take any order, so KV connectors get their way."""
        heads_first = hasattr(utils, "get_kv_cache_layout") and utils.get_kv_cache_layout() == "HND"
        if include_num_layers_dimension:
            return (1, 2, 0, 3, 4) if heads_first else (1, 0, 3, 2, 4)
        return (0, 1, 2, 3) if heads_first else (0, 2, 1, 3)


def maps_weights(config: VllmConfig) -> bool:
    """Whether a model's tensors are shared with another process, which names and lays them out as stock code does."""
    loads = config.load_config, getattr(config.speculative_config, "draft_load_config", None)
    exported = getattr(getattr(config, "model_share_config", None), "export", False)
    return exported or any(load and load.load_format in ("ipc_cache", "model_share") for load in loads)
