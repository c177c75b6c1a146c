"""Runs the server and a stock and a fastbackend engine for each case in the background, and hands out the results."""

import os
from multiprocessing.pool import ThreadPool

import pytest
import torch
from chat_server import serve_and_chat
from checkpoints import CONFIGS, write_checkpoint
from environment import ENGINE, SMOLLM2
from fp8_checkpoints import FP8_CASES, write_fp8
from fp32_reference import load_reference, position_errors
from lora_adapter import write_adapter
from scenarios import NGRAM_ARGUMENTS, PLAIN_SCENARIOS, alone_and_among_others, run_scenarios, speculative_decode

from fastbackend.compare.engine import OURS, STOCK
from fastbackend.compare.process import ChildError

# SGLang ignores Mistral's window, so that stock itself would fail there.
RANDOM_CASES = {"vllm": list(CONFIGS), "sglang": ["llama", "qwen2.5", "qwen3", "gemma2"]}[ENGINE]
PLAIN_CASES = ["smollm2", *RANDOM_CASES]
# SmolLM2 goes first: its 30 layers take longest to compile.
START_ORDER = ["smollm2", "ngram", "lora", "invariant", *FP8_CASES, *RANDOM_CASES]


def on_vllm(case):
    return [case] if ENGINE == "vllm" else []


class SmallEngines:
    def __init__(self, cases, server, output, checkpoints, device):
        self._device = device
        self._locations, self._jobs, self._unwritten, self._reference = {}, {}, {}, (None, None)
        # A few more engines than cores finish sooner than a second round would. The pool's threads are daemons, so an
        # interrupted run exits at once, which ends the engines too.
        self._pool = ThreadPool(len(os.sched_getaffinity(0)) * 5 // 4)
        if server:
            self._jobs["server"] = self._pool.apply_async(serve_and_chat, [output])
        for case in (case for case in START_ORDER if case in cases):
            scenarios, arguments, variables = PLAIN_SCENARIOS, {"model": SMOLLM2}, {}
            self._locations[case] = SMOLLM2
            if case == "ngram":
                scenarios, arguments = [speculative_decode], arguments | NGRAM_ARGUMENTS
            elif case == "lora":
                arguments, self._locations[case] = write_adapter(checkpoints / case)
            elif case == "invariant":
                scenarios, variables = [alone_and_among_others], {"VLLM_BATCH_INVARIANT": "1"}
            elif case in FP8_CASES:
                arguments, self._locations[case] = write_fp8(case, checkpoints / case, device)
            elif case in CONFIGS:
                self._locations[case] = str(checkpoints / case)
                arguments = {"model": self._locations[case], "skip_tokenizer_init": True}
                try:
                    write_checkpoint(case, checkpoints / case, device)
                except Exception as error:  # fails this case's tests alone
                    self._unwritten[case] = error
                    continue
            for variant in OURS, STOCK:
                job = scenarios, arguments, variables, variant, output / f"{case}.{variant}"
                self._jobs[case, variant] = self._pool.apply_async(run_scenarios, job)
        self._pool.close()

    def _result(self, key):
        try:
            return self._jobs[key].get()
        except ChildError as error:
            failure = f"{key} {error}\n{error.tail}"
        pytest.fail(failure, pytrace=False)

    def served(self):
        return self._result("server")

    def outcome(self, case, variant, scenario):
        if case in self._unwritten:
            raise self._unwritten[case]
        return self._result((case, variant))[scenario]

    def reference(self, case):
        """The fp32 model. Only the latest is kept, to leave the GPU's memory to the engines."""
        if self._reference[0] != case:
            self._reference = case, load_reference(self._locations[case], self._device)
        return self._reference[1]

    def errors(self, case, variant, scenario):
        requests = self.outcome(case, variant, scenario).requests
        return position_errors(self.reference(case), requests)

    def finish(self):
        """Wait for every engine to exit, and release the GPU's memory."""
        self._pool.join()
        self._reference = None, None
        torch.cuda.empty_cache()
