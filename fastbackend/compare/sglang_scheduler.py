"""Runs SGLang's scheduler process with a `Probe` that `collective_rpc` can reach."""

import pickle
import time
from pathlib import Path
from typing import Any

from sglang.srt.managers.io_struct import RpcReqOutput
from sglang.srt.managers.scheduler import Scheduler, run_scheduler_process
from sglang.srt.runtime_context import get_parallel

from fastbackend.compare.worker import Probe

# When a step's tokens reached the host, by the system's monotonic clock, and how many each request then had.
Step = tuple[float, list[tuple[str, int]]]


class SchedulerProbe(Probe):
    scheduler: Any

    def __init__(self) -> None:
        self.steps: list[Step] = []

    def get_model(self) -> Any:
        return self.scheduler.tp_worker.model_runner.model

    def probe_capacity(self) -> dict[str, int]:
        return {"context_tokens": self.scheduler.max_req_input_len, "cache_tokens": self.scheduler.max_total_num_tokens}

    def probe_steps(self) -> list[Step]:
        """The steps since the last call."""
        steps, self.steps = self.steps, []
        return steps


def run_scheduler(*arguments: Any, **options: Any) -> None:
    probe, stock_process, stock_handle = SchedulerProbe(), Scheduler.process_batch_result, Scheduler.handle_rpc_request

    def process_batch_result(scheduler: Any, batch: Any, result: Any) -> Any:
        outcome = stock_process(scheduler, batch, result)
        probe.steps.append((time.monotonic(), [(request.rid, len(request.output_ids)) for request in batch.reqs]))
        return outcome

    # SGLang's own handler returns no result.
    def handle_rpc_request(scheduler: Any, request: Any) -> Any:
        if not hasattr(probe, request.method):
            return stock_handle(scheduler, request)
        probe.scheduler, probe.rank = scheduler, get_parallel().tp_rank
        result = getattr(probe, request.method)(*request.parameters["arguments"])
        if probe.rank == 0:
            Path(request.parameters["answer"]).write_bytes(pickle.dumps(result))
        return RpcReqOutput(success=True, message="")

    Scheduler.process_batch_result, Scheduler.handle_rpc_request = process_batch_result, handle_rpc_request
    run_scheduler_process(*arguments, **options)
