"""The child process behind `Engine`: holds one engine and answers calls over a pipe. Each engine has a subclass."""

import signal
import sys
import traceback
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from zlib import crc32

from fastbackend.compare.accuracy import Scored
from fastbackend.compare.trace import Kernel, read_kernels
from fastbackend.compare.workloads import Run, Workload

TOP_TOKENS = 20  # the most that vLLM returns by default


class Driver(ABC):
    _vocabulary_size: int
    _tokenizer: Any  # None for a model without one

    @abstractmethod
    def describe(self) -> dict[str, Any]:
        """The engine's version under its name, the device, our launches, and the context and cache in tokens."""

    @abstractmethod
    def score(self, prompts: Sequence[list[int]], new_tokens: Sequence[int], score_prompts: bool) -> list[Scored]:
        """Continue the prompts as one batch. A prompt that is scored is not read from the prefix cache."""

    @abstractmethod
    def _time(self, prompts: list[list[int]], new_tokens: list[int]) -> tuple[Run, list[int]]:
        """The run, and how many tokens each request got."""

    @abstractmethod
    def _probe(self, method: str, *arguments: Any) -> Any:
        """Call a method of `Probe` beside the model, and return the first GPU's answer."""

    def tokenize(self, text: str) -> list[int]:
        """A model without a tokenizer gets a token for each word, which keeps the text's repetitions."""
        if self._tokenizer is None:
            return [crc32(word.encode()) % self._vocabulary_size for word in text.split()]
        return list(self._tokenizer.encode(text))

    def spread_routing(self) -> None:
        """Dummy biases dwarf the products of dummy weights, and would send every token to the same experts."""
        self._probe("probe_zero_biases")

    def run(self, workload: Workload, seed: str = "") -> Run:
        """Time one call that generates the whole workload, on random tokens."""
        wanted = [outputs for _, outputs in workload.lengths()]
        run, generated = self._time(workload.prompts(self._vocabulary_size, seed), wanted)
        if generated != wanted:
            raise RuntimeError(f"the engine did not generate every token of the workload {workload}")
        return run

    def apply(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Run a function of this driver in its process, which must be able to import it."""
        return function(self, *arguments)

    def trace(self, method: str, *arguments: Any) -> tuple[Any, list[Kernel]]:
        """The result of another method, and the kernels that it ran. The profiler may slow later calls too."""
        self._probe("probe_start_trace")
        result = getattr(self, method)(*arguments)
        with TemporaryDirectory() as folder:
            path = Path(folder, "trace.json")
            self._probe("probe_stop_trace", str(path))
            return result, read_kernels(path)


def serve(start: Callable[[dict[str, Any]], Driver]) -> None:
    """The process's one argument is its end of the pipe."""
    connection = Connection(int(sys.argv[1]))
    try:
        driver, result = start(connection.recv()), None
        # An ordinary exit lets the engine remove its sockets and shared memory.
        signal.signal(signal.SIGTERM, lambda *_: sys.exit())
        while True:
            connection.send((True, result))
            method, arguments = connection.recv()
            result = getattr(driver, method)(*arguments)
    except Exception:
        # Said at once, since the exit can hang on a broken engine core.
        traceback.print_exc()
        connection.send((False, None))
