"""Each scenario of the limits benchmark runs to its end at a tiny scale. Its times are not judged here."""

import pytest

from bookcast_ops.bench.limits import scenarios


@pytest.mark.parametrize("name", scenarios.SCENARIOS)
def test_a_scenario_reaches_its_limit_and_the_bystander_has_every_trade(name):
    figures = scenarios.measure(name, scale=0.001)
    assert (figures["unfinished"], figures["lost_trades"]) == ("", False)
    assert figures["handler"] > 0 and figures.get("relay", figures.get("gateway")) > 0 and figures["peak_mb"] > 0
