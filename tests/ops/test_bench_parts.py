"""Each of the SDK's, the handler's and the commands' measurements runs, and gives figures."""

import pytest

from bookcast_ops.bench import end_to_end, handler, sdk


@pytest.mark.parametrize(
    "measure",
    [
        lambda: sdk.measure_fold("quiet", 0.3),
        lambda: end_to_end.measure_latency(seconds=0.2),
        lambda: handler.measure_relays(seconds=0.2),
        lambda: end_to_end.measure_watch("small", 0.2),
    ],
    ids=["fold", "latency", "relays", "watch"],
)
def test_a_measurement_gives_figures(measure):
    figures = {name: value for name, value in measure().items() if "conflations" not in name}
    assert min(figures.values()) > 0


def test_trades_are_measured_on_a_capture(captures):
    assert 100 < handler.measure_trades("coinm", captures)["trade_bytes"] < 400


def test_a_missing_capture_is_named(tmp_path):
    with pytest.raises(handler.Unavailable, match="set BOOKCAST_CAPTURES"):
        handler.measure_frames(folder=tmp_path)
