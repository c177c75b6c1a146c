"""Drives one `vllm.LLM`."""

import time
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import vllm

from fastbackend.compare.accuracy import Scored
from fastbackend.compare.driver import TOP_TOKENS, Driver, serve
from fastbackend.compare.workloads import Run
from fastbackend.engines.hooks import replaced


def _greedy(tokens: int, **options: Any) -> Any:
    return vllm.SamplingParams(temperature=0.0, max_tokens=tokens, ignore_eos=True, **options)


class VllmDriver(Driver):
    def __init__(self, arguments: dict[str, Any]) -> None:
        self._options: dict[str, Any] = {"use_tqdm": False}
        if adapter := arguments.pop("lora_path", None):
            from vllm.lora.request import LoRARequest

            self._options["lora_request"] = LoRARequest("adapter", 1, adapter)
        self.llm = vllm.LLM(**arguments, worker_extension_cls="fastbackend.compare.worker.Probe")
        self._config = self.llm.llm_engine.vllm_config
        self._vocabulary_size = self._config.model_config.get_vocab_size()
        self._tokenizer = None if self._config.model_config.skip_tokenizer_init else self.llm.get_tokenizer()

    def describe(self) -> dict[str, Any]:
        return {
            "vllm": vllm.__version__,
            "device": self._probe("probe_device"),
            "launches": self._probe("probe_launches"),
            "context_tokens": self._config.model_config.max_model_len,
            "cache_tokens": self._config.cache_config.kv_cache_size_tokens,
        }

    def _time(self, prompts: list[list[int]], new_tokens: list[int]) -> tuple[Run, list[int]]:
        inputs = [{"prompt_token_ids": prompt} for prompt in prompts]
        sampling = [_greedy(count) for count in new_tokens]

        # `generate` returns only finished requests, so each step's tokens are noted on their way to it. The engine
        # core stamps them with the system's monotonic clock, which holds even while this process is still submitting.
        processor, steps = self.llm.llm_engine.output_processor, []
        process_outputs = processor.process_outputs

        def note_step(outputs: list[Any], **options: Any) -> Any:
            steps.append((options["engine_core_timestamp"], outputs))
            return process_outputs(outputs, **options)

        with replaced(processor, "process_outputs", note_step):
            start = time.monotonic()
            results = self.llm.generate(inputs, sampling, **self._options)
            seconds = time.monotonic() - start

        arrivals = defaultdict(list)
        for stamp, outputs in steps:
            for output in outputs:
                if output.new_token_ids:
                    arrivals[output.request_id].append((stamp - start, len(output.new_token_ids)))
        return Run(seconds, list(arrivals.values())), [len(result.outputs[0].token_ids) for result in results]

    def score(
        self, prompts: Sequence[list[int]], new_tokens: Sequence[int], score_prompts: bool, **media: Any
    ) -> list[Scored]:
        """Every prompt gets the `media`, such as an `image`."""
        prompt_logprobs = TOP_TOKENS if score_prompts else None
        sampling = [
            _greedy(count, logprobs=TOP_TOKENS, prompt_logprobs=prompt_logprobs, detokenize=False)
            for count in new_tokens
        ]
        inputs = [{"prompt_token_ids": prompt} | ({"multi_modal_data": media} if media else {}) for prompt in prompts]
        scored = []
        for result in self.llm.generate(inputs, sampling, **self._options):
            prompt, new = result.prompt_token_ids, result.outputs[0]
            rows = [*enumerate(result.prompt_logprobs or []), *enumerate(new.logprobs, len(prompt))]
            logprobs = {at: {token: entry.logprob for token, entry in row.items()} for at, row in rows if row}
            scored.append(Scored([*prompt, *new.token_ids], len(prompt), result.num_cached_tokens or 0, logprobs))
        return scored

    def _probe(self, method: str, *arguments: Any) -> Any:
        return self.llm.collective_rpc(method, args=arguments)[0]


if __name__ == "__main__":
    serve(VllmDriver)
