"""The five workloads on Llama-3.1-8B's shape, through the code of `fastbackend compare`, at the engine's defaults."""

import pytest
from environment import ENGINE, ENGINE_ARGUMENTS, TIMEOUT

from fastbackend.bench.models import resolve_model
from fastbackend.cli.common import stdout
from fastbackend.compare.comparison import Comparison, Settings
from fastbackend.compare.engine import OURS, STOCK
from fastbackend.compare.report import print_report
from fastbackend.compare.workloads import WORKLOADS


@pytest.fixture(scope="module")
def comparison(request, engines, output):
    engines.finish()
    selected = {test.callspec.params["workload"] for test in request.session.items if "workload" in test.fixturenames}
    settings = Settings(
        model=resolve_model("llama-3.1-8b"),
        workloads={name: workload for name, workload in WORKLOADS.items() if name in selected},
        output=output,
        repeats=2,
        engine_arguments=ENGINE_ARGUMENTS,
        timeout=TIMEOUT,
        engine=ENGINE,
    )
    result = Comparison(settings)
    result.run(lambda *_: result.write_json(output / "throughput.json"))
    result.write_json(output / "throughput.json")
    with request.config.pluginmanager.getplugin("capturemanager").global_and_fixture_disabled():
        print()
        print_report(result, stdout())
    return result


@pytest.mark.parametrize("workload", WORKLOADS)
def test_reaches_nine_tenths_of_stock(comparison, workload):
    for variant, side in comparison.sides.items():
        if workload not in side.timings:
            pytest.fail(f"{variant} {side.error}\n{side.log_tail}", pytrace=False)
    assert comparison.speedup(OURS, workload) >= 0.9


def test_keeps_the_kv_cache_capacity(comparison):
    stock, ours = (comparison.sides[variant].engine["cache_tokens"] for variant in (STOCK, OURS))
    assert ours >= 0.99 * stock
