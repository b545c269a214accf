import os
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from bookcast_ops.runtime.processes import NodeProcess
from simulator.world import World

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

CAPTURES = Path(os.environ.get("BOOKCAST_CAPTURES", Path(__file__).parents[2] / "shared" / "captures"))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    """In CI everything is there, so a skip is a failure."""
    report = yield
    if report.skipped and os.environ.get("BOOKCAST_NO_SKIPS"):
        report.outcome = "failed"
    return report


@pytest.fixture
def captures():
    if not CAPTURES.is_dir():
        pytest.skip("the venues' recordings are not ours to ship: set BOOKCAST_CAPTURES to a folder of them")
    return CAPTURES


@pytest.fixture
def world():
    return World()


@pytest.fixture
def venue(world):
    """Symbols A, B and C, through handler `h` and relay `r`."""
    venue = world.venue("ABC")
    world.handler("h", venue)
    world.relay("r", "h")
    world.run(0.3)
    return venue


@pytest.fixture
def handler():
    """A real process, with the sim market."""
    with NodeProcess("handler", "sim", "BTCUSD", "ETHUSD", "--rate", 300) as node:
        yield node


@pytest.fixture
def relay(handler):
    with NodeProcess("relay", "--upstream", handler.address) as node:
        yield node
