"""Starts every small engine that the selected tests need at once, since a start is mostly CPU time.

Tests run as their engines end, and failures are printed at once, so that a run that is cut short still has verdicts.
"""

import time
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory, mkdtemp

import pytest
from cases import CASES
from environment import CASE_NAMES, ENGINE, OUTPUT
from small_engines import SERVER, SmallEngines

from fastbackend.cli.common import require_gpu
from fastbackend.compare.engine import OURS, STOCK
from fastbackend.engines.support import ENGINE_NAMES

_ENGINES = pytest.StashKey[SmallEngines]()


def _engines_of(test):
    if "served" in test.fixturenames:
        return {SERVER}
    case = test.callspec.params["case"] if "case" in test.fixturenames else None
    variants = (OURS, STOCK) if test.get_closest_marker("stock") else (OURS,)
    beside = {(test.callspec.params["beside"], OURS)} if "beside" in test.fixturenames else set()
    return {(case, variant) for variant in variants if case in CASES} | beside


@cache
def _lacking():
    if not find_spec(ENGINE):
        return f"needs {ENGINE_NAMES[ENGINE]}"
    try:
        require_gpu()
    except RuntimeError:
        return "needs a Hopper GPU (compute capability 9.0)"


@cache
def _output():
    folder = Path(OUTPUT or mkdtemp(prefix="fastbackend-e2e-")).resolve()
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def pytest_collection_modifyitems(items):
    if unknown := set(CASE_NAMES) - {*CASES, SERVER[0]}:
        raise pytest.UsageError(f"FASTBACKEND_E2E_CASES has no {', '.join(unknown)}: list server or {', '.join(CASES)}")
    if CASE_NAMES:
        items[:] = [test for test in items if any(case in CASE_NAMES for case, _ in _engines_of(test))]


@pytest.hookimpl(tryfirst=True)
def pytest_runtestloop(session):
    """Runs the tests of the small engines, and leaves the others to pytest's own loop."""
    if session.config.option.collectonly or session.testsfailed or _lacking():
        return
    waiting = [test for test in session.items if _engines_of(test)]
    session.items = [test for test in session.items if test not in waiting]
    checkpoints = TemporaryDirectory()
    session.config.add_cleanup(checkpoints.cleanup)
    wanted = set().union(*map(_engines_of, waiting))
    engines = session.config.stash[_ENGINES] = SmallEngines(wanted, _output(), Path(checkpoints.name), "cuda")
    while waiting:
        ready = [test for test in waiting if all(map(engines.ended, _engines_of(test)))]
        # Case by case, so that each reference is loaded once.
        for test in sorted(ready, key=lambda test: min(_engines_of(test))):
            waiting.remove(test)
            test.ihook.pytest_runtest_protocol(item=test, nextitem=None)
            if session.shouldfail:
                raise session.Failed(session.shouldfail)
        time.sleep(0.1)
    # pytest's loop would take the failures so far for errors of collection, and stop.
    session.config.option.continue_on_collection_errors = True


def pytest_runtest_setup():
    if lacking := _lacking():
        pytest.skip(lacking)


def pytest_runtest_logreport(report):
    if report.failed:
        print("", report.nodeid, *report.longreprtext.splitlines()[-12:], sep="\n", flush=True)


@pytest.fixture(scope="session")
def output():
    """The folder for logs, profiles and results."""
    return _output()


@pytest.fixture(scope="session")
def engines(request):
    return request.config.stash[_ENGINES]


@pytest.fixture
def served(engines):
    return engines.served()
