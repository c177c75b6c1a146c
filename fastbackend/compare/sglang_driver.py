"""Drives one `sglang.Engine`."""

import pickle
import time
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import sglang
from sglang.srt.entrypoints.engine import Engine
from sglang.srt.managers.io_struct import EmbeddingReqInput

from fastbackend.compare.accuracy import Scored
from fastbackend.compare.driver import TOP_TOKENS, Driver, serve
from fastbackend.compare.sglang_scheduler import run_scheduler
from fastbackend.compare.workloads import Run


def _greedy(new_tokens: Sequence[int]) -> list[dict[str, Any]]:
    return [{"temperature": 0.0, "max_new_tokens": count, "ignore_eos": True} for count in new_tokens]


class _ProbedEngine(Engine):
    run_scheduler_process_func = staticmethod(run_scheduler)


class SglangDriver(Driver):
    def __init__(self, arguments: dict[str, Any]) -> None:
        options = {"log_level": "info"} | arguments
        self.model = options.pop("model")
        self._engine = _ProbedEngine(model_path=self.model, **options)
        self._tokenizer = self._engine.tokenizer_manager.tokenizer
        self._vocabulary_size = self._engine.tokenizer_manager.model_config.vocab_size

    def describe(self) -> dict[str, Any]:
        facts = {"device": self._probe("probe_device"), "launches": self._probe("probe_launches")}
        return {"sglang": sglang.__version__, **facts, **self._probe("probe_capacity")}

    def score(
        self, prompts: Sequence[list[int]], new_tokens: Sequence[int], score_prompts: bool, **media: Any
    ) -> list[Scored]:
        """`media`, such as `image_data`, have an entry for each prompt."""
        results = self._engine.generate(
            input_ids=list(prompts),
            sampling_params=_greedy(new_tokens),
            return_logprob=True,
            logprob_start_len=0 if score_prompts else -1,
            top_logprobs_num=TOP_TOKENS,
            **media,
        )
        scored = []
        for prompt, result in zip(prompts, results, strict=True):
            meta = result["meta_info"]
            tokens = [*prompt, *result["output_ids"]]
            logprobs = _rows(meta, "input", tokens, 0) if score_prompts else {}
            logprobs |= _rows(meta, "output", tokens, len(prompt))
            scored.append(Scored(tokens, len(prompt), meta["cached_tokens"], logprobs))
        return scored

    def embed(self, prompts: Sequence[list[int]]) -> list[list[float]]:
        # `Engine.encode` takes only text.
        replies = self._engine.tokenizer_manager.generate_request(EmbeddingReqInput(input_ids=list(prompts)), None)
        return [result["embedding"] for result in self._engine.loop.run_until_complete(anext(replies))]

    def acceptance_lengths(self, prompts: Sequence[list[int]], new_tokens: Sequence[int]) -> list[float]:
        """With speculative decoding, the tokens that each request gets from a step of the target."""
        results = self._engine.generate(input_ids=list(prompts), sampling_params=_greedy(new_tokens))
        return [result["meta_info"]["completion_tokens"] / result["meta_info"]["spec_verify_ct"] for result in results]

    def update_weights(self, folder: str) -> tuple[bool, str]:
        """Whether the engine took this checkpoint in place of its own, and what it says."""
        succeeded, message, *_ = self._engine.update_weights_from_disk(folder, load_format="auto")
        return succeeded, message

    def _time(self, prompts: list[list[int]], new_tokens: list[int]) -> tuple[Run, list[int]]:
        self._probe("probe_steps")
        start = time.monotonic()
        results = self._engine.generate(input_ids=prompts, sampling_params=_greedy(new_tokens))
        seconds = time.monotonic() - start

        arrivals, seen = defaultdict(list), Counter[str]()
        for stamp, counts in self._probe("probe_steps"):
            for request, count in counts:
                if count > seen[request]:
                    arrivals[request].append((stamp - start, count - seen[request]))
                    seen[request] = count
        # The overlap scheduler can finish a step of the previous call after this one has begun.
        run = Run(seconds, [arrivals[result["meta_info"]["id"]] for result in results])
        return run, [result["meta_info"]["completion_tokens"] for result in results]

    def _probe(self, method: str, *arguments: Any) -> Any:
        with TemporaryDirectory() as folder:
            answer = Path(folder, "answer")
            self._engine.collective_rpc(method, arguments=list(arguments), answer=str(answer))
            return pickle.loads(answer.read_bytes())


def _rows(meta: dict[str, Any], part: str, tokens: list[int], first: int) -> dict[int, dict[int, float]]:
    """SGLang lists the token at a position apart from the likeliest ones, and reports the highest token id as 0."""
    rows = enumerate(zip(meta[f"{part}_token_logprobs"], meta[f"{part}_top_logprobs"], strict=True), first)
    return {at: {tokens[at]: actual[0]} | {token: value for value, token, _ in top} for at, (actual, top) in rows if at}


if __name__ == "__main__":
    serve(SglangDriver)
