"""No figure is ever cut off, and nothing that matters is out of reach on a phone."""

import re

import pytest
from playwright.sync_api import expect

from bookcast_ops.runtime.processes import NodeProcess
from page.reading import clipped, expect_state, ladder, tape, wait_for_ladder
from support.realtime import wait_for

WIDTHS = 360, 700, 1000, 1280


@pytest.mark.parametrize("font", ["Inter", "DejaVu Sans"])
def test_a_real_recordings_figures_are_whole(captures, visit, font):
    with (
        NodeProcess("handler", "--replay", captures / "binance/four-pairs.jsonl.gz", "--speed", "max") as handler,
        NodeProcess("gateway", "--upstream", handler.address) as gateway,
    ):
        page = visit(gateway, "instrument=binance:BLZETH")
        page.add_style_tag(content=f":root {{ font-family: '{font}' }}")
        expect_state(page, "ended")
        for name in page.locator("#matches > div > :first-child").all_text_contents():
            page.evaluate("(name) => (location.hash = `instrument=${name}`)", name)
            expect(page.locator("#name")).to_have_text(name)
            expect_state(page, "ended")
            for width in WIDTHS:
                resize(page, width)
                assert clipped(page) == [], (name, width)


def resize(page, width):
    page.set_viewport_size({"width": width, "height": 720})
    page.evaluate("async () => { for (let frame = 0; frame < 3; frame++) await new Promise(requestAnimationFrame); }")


@pytest.mark.parametrize("digits", [4, 9, 15, 60])
def test_figures_of_any_length_are_whole(feed, gateway, visit, digits):
    whole, places = 10 ** (digits - 1), "9" * digits
    bids, asks = ([(f"{whole + side * step}.{places}",) * 2 for step in range(1, 31)] for side in (-1, 1))
    feed.define("LONG")
    feed.snapshot("LONG", bids, asks)
    feed.trade("LONG", 1, *asks[0], "buy")
    page = visit(gateway, "instrument=desk:LONG")
    wait_for(lambda: tape(page) == ["1"] and page.text_content("#ask").endswith(places))
    for width in WIDTHS:
        resize(page, width)
        assert clipped(page) == [], width
        assert page.evaluate("document.documentElement.scrollWidth") == width
    listed = page.locator("#matches > div:has-text('LONG') > :last-child")
    expect(listed).to_have_text(page.text_content("#last") if digits == 4 else "too long")


def test_the_candles_legend_stays_in_its_box_wherever_it_wraps(feed, gateway, visit):
    feed.trade("GOLD", 1, "2400.3", 100, "buy")
    page = visit(gateway)
    legend = page.locator("#candle-legend")
    expect(legend).to_contain_text("2,400.30")
    for width in range(120, 260, 2):
        legend.evaluate("(legend, width) => (legend.style.width = `${width}px`)", width)
        assert clipped(page) == [], width


def test_a_panel_widens_as_soon_as_a_longer_figure_comes(feed, gateway, visit):
    page = visit(gateway)
    wait_for(lambda: ladder(page))
    feed.update("GOLD", bids=[("2400.1", 10**20)])
    wait_for_ladder(page, [("2400.1", 10**20)], [("2400.3", 700)])
    assert clipped(page) == []


def test_on_a_phone_the_name_and_state_stay_in_view_and_the_depth_chart_answers_a_touch(feed, gateway, visit):
    page = visit(gateway, width=360, touch=True)
    expect_state(page, "live")
    page.tap("#depth", position={"x": 3, "y": 60})
    expect(page.locator("#depth-legend")).to_have_text("500 bid at 2,400.10 or better")
    page.tap("#tape-panel h2")
    expect(page.locator("#depth-legend")).to_contain_text("in the best")
    page.evaluate("document.getElementById('instrument-view').scrollTop = 1e6")
    feed.mark_stale("GOLD", reason="the desk has gone home")
    expect_state(page, "stale")
    for part in ("#name", "#state", "#reason", "footer a"):
        expect(page.locator(part)).to_be_in_viewport(ratio=1)
    expect(page.locator("#last")).not_to_be_in_viewport()
    assert clipped(page) == []


def test_on_a_phone_the_search_can_be_cleared(gateway, visit):
    page = visit(gateway, width=360, touch=True)
    expect(page.locator("#clear-search")).to_be_hidden()
    page.fill("#search", "nothing")
    expect(page.locator("#match-count")).to_have_text("0 of 1")
    page.tap("#clear-search")
    expect(page.locator("#search")).to_have_value("")
    expect(page.locator("#matches > div")).to_be_visible()


def test_on_a_phone_a_nodes_name_and_state_are_seen_together(market, visit):
    page = visit(market[2], "view=network", width=360)
    expect(page.locator("#tree .node")).to_have_text([re.compile(node.address) for node in market])
    assert clipped(page) == []
    rights = page.locator("#tree :is(.node, .badge)").evaluate_all(
        "all => all.map((each) => each.getBoundingClientRect().right)"
    )
    assert len(rights) == 6 and max(rights) <= 360


def test_on_a_phone_each_feeds_card_names_its_node(handler, feed, visit):
    with NodeProcess("gateway", "--upstream", handler.address, "--upstream", feed.address) as gateway:
        for width, times_named in (360, 2), (1280, 1):
            names = visit(gateway, "view=network", width=width).locator("#tree .node > span", has_text=gateway.address)
            expect(names).to_have_count(2)
            expect(names.filter(visible=True)).to_have_count(times_named)
