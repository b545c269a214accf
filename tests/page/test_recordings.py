"""A recording is not passed off as the present."""

import re

from playwright.sync_api import expect

from bookcast_ops.runtime.processes import NodeProcess
from page.reading import expect_state, tape
from support.realtime import free_address, wait_for
from support.recordings import read_lines, write_capture

DATED = r"20\d\d-\d\d-\d\d\s\d\d:\d\d:\d\d"


def test_the_end_of_a_recording_is_said_with_its_date_and_it_can_be_played_again(captures, tmp_path, visit):
    lines = read_lines(captures, "binance-usdm/btcusdt")
    half = write_capture(tmp_path / "half.jsonl", lines[: len(lines) // 2])
    address = free_address()
    replay = "handler", "--listen", address, "--stream-port", 0, "--speed", "max", "--replay"
    with NodeProcess("gateway", "--upstream", address) as gateway:
        page = visit(gateway)
        with NodeProcess(*replay, captures / "binance-usdm/btcusdt.jsonl.gz"):
            expect_state(page, "ended")
            expect(page.locator("#state")).to_have_text("ended")
            expect(page.locator("#age")).to_be_empty()
            expect(page.locator("#reason")).to_have_text(re.compile(f"The recording ended at {DATED} UTC"))
            expect(page).to_have_title(re.compile("ENDED"))
            for part in ("#changed", "#candle-legend", "#tape tr[data-trade] >> nth=0"):
                expect(page.locator(part)).to_have_text(re.compile(DATED))
            end = page.text_content("#reason")
        expect_state(page, "stale")
        with NodeProcess(*replay, half):
            wait_for(
                lambda: page.get_attribute("#market", "data-state") == "ended" and page.text_content("#reason") != end
            )
            ended_at = re.search(DATED, page.text_content("#reason"))[0]

            def is_no_later(part):
                shown = re.search(DATED, page.text_content(part))
                return shown and shown[0].replace("\xa0", " ") <= ended_at

            wait_for(lambda: is_no_later("#candle-legend") and is_no_later("#tape tr[data-trade]"))
            assert not any(row.startswith("Gap") for row in tape(page))


def test_todays_times_have_no_date(market, visit):
    page = visit(market[2])
    expect(page.locator("#tape td").first).to_have_text(re.compile(r"^\d\d:\d\d:\d\d\.\d{3}$"))
