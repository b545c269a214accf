import json

import pytest
from click.testing import CliRunner
from hypothesis import given
from hypothesis import strategies as st

from bookcast_ops import Failure
from bookcast_ops.bench import __main__ as entry
from bookcast_ops.bench import parts
from bookcast_ops.bench.handler import Unavailable
from bookcast_ops.bench.search import RATE_MAX, Search, interleave, medians
from bookcast_ops.bench.suite import PARTS, TARGETS


def figures(rate, capacity, **more):
    ratio = 1.0 if rate < 2 * capacity else 0.5
    return {"p99_ms": 100 * rate / capacity, "delivered_ratio": ratio, "load_limited": False} | more


def search(probe, hint, **options):
    searching = Search(probe, hint, **options)
    assert interleave({"fake": searching.turns()}) == {}
    return searching


@given(st.integers(200, 4_000_000), st.integers(1, 9_000_000), st.booleans())
def test_a_search_finds_the_capacity_from_any_hint(capacity, hint, rough):
    found = search(lambda rate: figures(rate, capacity), hint, rough=rough)
    assert capacity / (1.23 if rough else 1.06) <= found.result()["capacity"] <= capacity
    assert len(found.runs) <= 18


def test_a_good_hint_takes_four_runs():
    best = search(lambda rate: figures(rate, 33_000), 1000).result()["capacity"]
    assert len(search(lambda rate: figures(rate, 33_000), best).runs) == 4


@pytest.mark.parametrize("fluke", [1, 10**9])
@pytest.mark.parametrize("when", range(7))
def test_one_freak_run_does_not_move_the_answer(when, fluke):
    capacities = iter([33_000] * when + [fluke] + [33_000] * 99)
    steady = search(lambda rate: figures(rate, 33_000), 20_000).result()["capacity"]
    assert search(lambda rate: figures(rate, next(capacities)), 20_000).result()["capacity"] == steady


def test_a_search_says_what_stopped_it():
    def result(capacity, load_limited=False):
        return search(lambda rate: figures(rate, capacity, load_limited=load_limited and rate > capacity), 500).result()

    assert result(9000)["limit"] == "server" and result(9000, True)["limit"] == "load generator"
    assert result(1)["capacity"] == 0 and result(10 * RATE_MAX)["limit"] == "not reached"


def test_jobs_take_turns_and_fail_alone():
    order = []

    def job(name, turns):
        for _ in range(turns):
            order.append(name)
            yield
        if name == "b":
            raise Failure("it broke")

    assert list(interleave({"a": job("a", 3), "b": job("b", 1), "c": job("c", 2)})) == ["b"]
    assert "".join(order) == "abcaca"


def test_medians_hide_neither_a_loss_nor_a_recovery_that_never_came():
    runs = [
        {"p99_ms": p99, "events_lost": lost, "recovery_s": took}
        for p99, lost, took in [(1, 0, 0.1), (9, 4, None), (2, 0, None)]
    ]
    assert medians(runs) == {"p99_ms": 2, "events_lost": 4, "recovery_s": None}


@pytest.fixture
def suite(monkeypatch, tmp_path):
    """On fake servers. `broken` maps a server's name to what it raises."""

    def run(workload, crowd, server, delivery_timeout_ns):
        if server.name in invoke.broken:
            raise invoke.broken[server.name]
        capacity = 400_000 if server.name == "bookcast" else 100_000 if server.batched else 30_000
        return figures(workload.rate, capacity, relay_cpu=0.02)

    def invoke(*words):
        return CliRunner().invoke(entry.main, [*map(str, words), "--results", str(tmp_path / "results.json")])

    invoke.broken = {}
    monkeypatch.setattr(parts, "run", run)
    monkeypatch.setattr(entry, "exit_on_sigterm", lambda: None)
    return invoke


def verdict(output, measure):
    return next(line for line in output.splitlines() if measure in line).split("|")[-2].strip()


def test_the_suite_reports_saves_and_draws(suite, tmp_path):
    first = suite("capacity", "load", "--chart", tmp_path / "a.svg")
    assert first.exit_code == 0
    assert (verdict(first.stdout, "best plain"), verdict(first.stdout, "best batched")) == ("met", "not met")
    assert verdict(suite("idle").stdout, "share of a core") == "met"
    again = suite("capacity", "load", "--saved", "--chart", tmp_path / "b.svg")
    assert again.stdout == first.stdout and (tmp_path / "a.svg").read_bytes() == (tmp_path / "b.svg").read_bytes()
    assert "no results for burst" in suite("burst", "--saved").stderr


@pytest.mark.parametrize(
    "error", [Failure("nats-server is not installed"), RuntimeError("nats-server is not installed")]
)
def test_a_failure_loses_no_other_part_and_meets_no_target(suite, tmp_path, error):
    suite.broken["nats"] = error
    result = suite("capacity", "idle")
    assert result.exit_code == 1 and "nats-server is not installed" in result.stdout
    assert verdict(result.stdout, "best plain") == "not measured"
    assert json.loads((tmp_path / "results.json").read_text())["idle"]["rows"]["Bookcast"]["relay_cpu"] == 0.02


def test_a_part_that_lacks_its_recordings_is_skipped(suite):
    suite.broken["bookcast"] = Unavailable("there are no recordings")
    result = suite("idle")
    assert result.exit_code == 0 and "skipped: there are no recordings" in result.stdout
    assert verdict(result.stdout, "share of a core") == "not measured"


@pytest.mark.parametrize("text", ["", "[1]", '{"name": "mine"}', '{"a": 1}'])
def test_another_file_is_not_overwritten(suite, tmp_path, text):
    (tmp_path / "results.json").write_text(text)
    assert "is not a file of the suite's results" in suite("idle").stderr
    assert (tmp_path / "results.json").read_text() == text


def test_every_target_has_its_part():
    assert {target.part for target in TARGETS} <= set(PARTS)
