"""Runs the server and the small engines in the background, and hands out the results."""

from collections import defaultdict
from multiprocessing.pool import ThreadPool

import pytest
import torch
from cases import CASES
from chat_server import serve_and_chat
from environment import CASE_NAMES, JOBS
from fp32_reference import load_reference, load_rounded
from scenarios import run_scenarios

from fastbackend.compare.engine import OURS, STOCK
from fastbackend.compare.process import ChildError

SERVER = "server", OURS


class SmallEngines:
    def __init__(self, wanted, output, checkpoints, device):
        """`wanted` has pairs of a case and a variant."""
        self._device, self._output = device, output
        self._locations, self._jobs, self._unwritten, self._models = {}, {}, {}, {}
        self._outcomes = defaultdict(dict)
        # The pool's threads are daemons, so an interrupted run exits at once, which ends the engines too.
        self._pool = ThreadPool(JOBS)
        if SERVER in wanted:
            self._jobs[SERVER] = self._pool.apply_async(serve_and_chat, [output])
        for name in filter(CASES.__contains__, CASE_NAMES or CASES):
            if variants := [variant for variant in (OURS, STOCK) if (name, variant) in wanted]:
                self._start(name, CASES[name], variants, checkpoints / name)
        self._pool.close()

    def _start(self, name, case, variants, folder):
        try:
            arguments, self._locations[name] = case.write(folder, self._device)
        except Exception as error:  # fails this case's tests alone
            self._unwritten[name] = error
            return
        for variant in variants:
            stem, outcomes = self._output / f"{name}.{variant}", self._outcomes[name, variant]
            settings = arguments | case.arguments | (case.stock_arguments if variant == STOCK else {})
            job = case.scenarios, settings, case.variables, variant, stem, outcomes
            self._jobs[name, variant] = self._pool.apply_async(run_scenarios, job)

    def ended(self, key):
        return key not in self._jobs or self._jobs[key].ready()

    def _result(self, key):
        if key[0] in self._unwritten:
            raise self._unwritten[key[0]]
        try:
            return self._jobs[key].get()
        except ChildError as error:
            failure = f"{key} {error}\n{error.tail}"
        pytest.fail(failure, pytrace=False)

    def served(self):
        return self._result(SERVER)

    def outcome(self, case, variant, scenario):
        """An engine that failed in one scenario still has the outcomes of those before."""
        if scenario not in self._outcomes[case, variant]:
            self._result((case, variant))
        return self._outcomes[case, variant][scenario]

    def log(self, case):
        self.outcome(case, OURS, CASES[case].scenarios[0])
        return (self._output / f"{case}.{OURS}.log").read_text(errors="replace")

    def _model(self, load, case, *arguments):
        """Only the latest of each kind is kept, to leave the GPU's memory to the engines."""
        if self._models.get(load, [None])[0] != case:
            self._models[load] = case, load(self._locations[case], self._device, *arguments)
        return self._models[load][1]

    def reference(self, case):
        return self._model(load_reference, case)

    def rounded(self, case):
        return self._model(load_rounded, case, CASES[case].fp8)

    def finish(self):
        """Wait for every engine to exit, and release the GPU's memory."""
        self._pool.join()
        self._models.clear()
        torch.cuda.empty_cache()
