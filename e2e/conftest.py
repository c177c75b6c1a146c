"""Starts every small engine that the selected tests need at once, since a start is mostly CPU time."""

from importlib.util import find_spec
from pathlib import Path

import pytest
from environment import ENGINE, OUTPUT
from small_engines import START_ORDER, SmallEngines

from fastbackend.cli.common import require_gpu
from fastbackend.engines.support import ENGINE_NAMES


def _case_of(test):
    return test.callspec.params["case"] if "case" in test.fixturenames else None


def pytest_collection_modifyitems(items):
    """Tests follow the order in which their engines start, so that a run that is cut short still has verdicts."""

    def place(test):
        if _case_of(test) in START_ORDER:
            return START_ORDER.index(_case_of(test))
        return -1 if "served" in test.fixturenames else len(START_ORDER)

    items.sort(key=place)


def pytest_runtest_setup():
    if not find_spec(ENGINE):
        pytest.skip(f"needs {ENGINE_NAMES[ENGINE]}")
    try:
        require_gpu()
    except RuntimeError:
        pytest.skip("needs a Hopper GPU (compute capability 9.0)")


@pytest.fixture(scope="session")
def output(tmp_path_factory):
    """The folder for logs, profiles and results."""
    folder = Path(OUTPUT or tmp_path_factory.mktemp("output")).resolve()
    folder.mkdir(parents=True, exist_ok=True)
    return folder


@pytest.fixture(scope="session")
def engines(request, output, tmp_path_factory):
    tests = request.session.items
    cases = set(map(_case_of, tests))
    server = any("served" in test.fixturenames for test in tests)
    return SmallEngines(cases, server, output, tmp_path_factory.mktemp("checkpoints"), "cuda")


@pytest.fixture
def served(engines):
    return engines.served()
