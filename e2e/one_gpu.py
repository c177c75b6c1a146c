"""A vLLM worker whose ranks all share the first GPU. NCCL refuses that, so they sum through gloo."""

from vllm.platforms import current_platform
from vllm.v1.worker.gpu_worker import Worker


class SharingWorker(Worker):
    def init_device(self):
        first = current_platform.device_id_to_physical_device_id(0)
        self.parallel_config.assigned_physical_gpu_ids = [first] * self.parallel_config.world_size
        current_platform.dist_backend = "gloo"
        super().init_device()
