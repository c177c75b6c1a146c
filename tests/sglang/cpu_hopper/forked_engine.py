"""What a fork server holds, so that each test's engine starts without importing SGLang and its models again."""

import os
import sys

import cpu_hopper
from sglang.srt.plugins import load_plugins

from fastbackend.compare.driver import serve
from fastbackend.compare.sglang_driver import SglangDriver

load_plugins()
import sglang.srt.models.registry  # noqa: E402, F401  (after the plugin, which stands in for a module that they need)


class Driver(SglangDriver):
    def saving_error(self, folder):
        try:
            self._engine.collective_rpc("save_sharded_model", path=folder, pattern=None, max_size=None)
        except (AssertionError, RuntimeError) as error:  # By release.
            return str(error)

    def direct_update_error(self):
        self._engine.begin_weight_update()
        _, message = self._engine.update_weights_from_tensor([], load_format="direct")
        self._engine.end_weight_update()
        return message


def run(connection, variables, log):
    os.setsid()
    with open(log, "w") as file:
        for descriptor in 1, 2:
            os.dup2(file.fileno(), descriptor)
    os.environ.update(variables)
    cpu_hopper.fork_children()
    sys.argv[1:] = [str(connection.fileno())]
    serve(Driver)
