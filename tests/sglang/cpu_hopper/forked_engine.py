"""What a fork server holds, so that each test's engine starts without importing SGLang and its models again."""

import os
import sys

import cpu_hopper
from sglang.srt.plugins import load_plugins

from fastbackend.compare.driver import serve
from fastbackend.compare.sglang_driver import SglangDriver

load_plugins()
import sglang.srt.models.registry  # noqa: E402, F401  (after the plugin, which stands in for a module that they need)


def run(connection, variables, log):
    os.setsid()
    with open(log, "w") as file:
        for descriptor in 1, 2:
            os.dup2(file.fileno(), descriptor)
    os.environ.update(variables)
    cpu_hopper.fork_children()
    sys.argv[1:] = [str(connection.fileno())]
    serve(SglangDriver)
