"""Ways to read the page, and to give it something to show."""

import json
import re
import urllib.request
from decimal import Decimal

from playwright.sync_api import expect

from support.realtime import wait_for

MARKUP = "<img/src=x/onerror=alert(1)><b>&amp;"
READ_LADDER = """() => {
    const rows = (id) => [...document.getElementById(id).rows].map((row) => row.innerText.split("\\t"));
    const { state } = document.getElementById("market").dataset;
    return [state, document.getElementById("sequence").innerText, rows("bids"), rows("asks").reverse()];
}"""
# Judged frame by frame, so that a busy machine, which paints fewer, cannot fail it.
WATCH_FRAMES = """() => {
    const watch = (time) => {
        const veiled = getComputedStyle(document.getElementById("veil")).opacity > 0.5;
        if (document.getElementById("market").dataset.state === "live" && !veiled) window.lastLiveFrame = time;
        requestAnimationFrame(watch);
    };
    watch(performance.now());
}"""


def expect_state(page, state):
    expect(page.locator("#market")).to_have_attribute("data-state", state)


def ladder(page):
    """The sequence and levels on the screen, if it shows a live book. Each row's total is checked."""
    state, sequence, *sides = page.evaluate(READ_LADDER)
    if state != "live":
        return None
    sides = [[[Decimal(text.replace(",", "")) for text in row] for row in side if row[0]] for side in sides]
    for side in sides:
        assert [row[2] for row in side] == [sum(row[1] for row in side[: at + 1]) for at in range(len(side))]
    return int(re.sub(r"\D", "", sequence)), *([(price, size) for price, size, _ in side] for side in sides)


def wait_for_ladder(page, bids, asks):
    expected = tuple([(Decimal(price), Decimal(size)) for price, size in side] for side in (bids, asks))
    wait_for(lambda: (ladder(page) or ())[1:] == expected)


def tape(page):
    """Oldest first: the id of each trade, and the text of any other row."""
    return page.locator("#tape tr").evaluate_all("rows => rows.map((row) => row.dataset.trade ?? row.innerText)")[::-1]


def publish_trades(feed, numbers, updates_each=1):
    for number in numbers:
        feed.trade("GOLD", number, "2400.3", 1, "buy")
        for step in range(updates_each)[::-1]:
            feed.update("GOLD", bids=[("2400.1", number + step)])


def expect_trades(page, last):
    wait_for_ladder(page, [("2400.1", last)], [("2400.3", 700)])
    wait_for(lambda: str(last) in tape(page))
    assert tape(page) == [str(number) for number in range(1, last + 1)]


def report(gateway):
    with urllib.request.urlopen(f"http://{gateway.address}/tree") as response:
        return next(node for node in json.load(response)["nodes"] if node["role"] == "gateway")


def clipped(page):
    """The text of whatever holds a digit and is cut off at the side, by its own box or by any around it."""
    return page.evaluate("""() => {
        const found = [];
        for (const holder of document.querySelectorAll("td, dd, #last, .legend, .panel header span, footer a")) {
            if (!/\\d/.test(holder.textContent) || !holder.checkVisibility()) continue;
            const range = document.createRange();
            range.selectNodeContents(holder);
            const text = range.getBoundingClientRect();
            for (let box = holder; box; box = box.parentElement) {
                const { left, width } = box.getBoundingClientRect();
                const right = left + (box.clientWidth || width);
                if (width && (text.left < left - 1 || text.right > right + 1)) found.push(holder.textContent);
            }
        }
        const ladder = document.getElementById("ladder");
        const scrolls = ladder.scrollHeight > ladder.clientHeight && document.getElementById("bids").rows.length > 1;
        return scrolls ? [...found, "the ladder's last rows"] : found;
    }""")
