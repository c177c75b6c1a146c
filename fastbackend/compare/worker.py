"""Methods that run beside the model, for a driver to call. vLLM mixes them into its worker."""

import torch
from torch.profiler import ProfilerActivity, profile

from fastbackend.ops.library import launch_counts


class Probe:
    rank: int

    def probe_device(self) -> str:
        return torch.cuda.get_device_name()

    def probe_launches(self) -> dict[str, int]:
        return launch_counts()

    def probe_zero_biases(self) -> None:
        model = self.get_model()  # type: ignore[attr-defined]
        with torch.inference_mode():
            for name, parameter in model.named_parameters():
                if name.endswith("bias"):
                    parameter.zero_()

    def probe_start_trace(self) -> None:
        # An engine's own profiler also records host ops, which slows eager steps and widens the gaps between kernels.
        self._probe_profiler = profile(activities=[ProfilerActivity.CUDA])
        torch.cuda.synchronize()
        self._probe_profiler.start()

    def probe_stop_trace(self, path: str) -> None:
        torch.cuda.synchronize()
        self._probe_profiler.stop()
        if self.rank == 0:
            self._probe_profiler.export_chrome_trace(path)
