"""The page shows what the token allows now, no less and no more."""

from types import SimpleNamespace

import pytest
from playwright.sync_api import expect

from bookcast_ops.runtime.processes import NodeProcess
from page.reading import expect_state
from support.realtime import bookcast

REFUSALS = "status of 40[13]"


@pytest.fixture
def secured(tmp_path):
    def keys(command):
        result = bookcast("keys", *command.split(), "--dir", tmp_path)
        assert result.returncode == 0, result.stderr

    def enter(page, name):
        file = tmp_path / f"{name}.token"
        page.fill("#token", f" {file.read_text().strip()} " if file.exists() else name)
        page.press("#token", "Enter")

    for command in ("init", "new node --node --admin", "new ann --token --allow sim:ETH*", "new ops --token --admin"):
        keys(command)
    options = "--key", tmp_path / "node.key", "--grants", tmp_path / "grants.toml"
    with (
        NodeProcess("handler", "sim", "BTCUSD", "ETHUSD", "--rate", 20, *options) as handler,
        NodeProcess("gateway", "--upstream", handler.address, *options) as gateway,
    ):
        yield SimpleNamespace(gateway=gateway, keys=keys, enter=enter)


def test_a_token_is_asked_for_opens_only_what_it_may_and_can_be_signed_out(secured, visit):
    page = visit(secured.gateway, excused=REFUSALS)
    expect(page.locator("#token-reason")).to_contain_text("ask its operator")
    secured.enter(page, "wrong ✓")
    expect(page.locator("#token-reason")).to_contain_text("not in the grants")
    secured.enter(page, "ann")
    expect_state(page, "live")
    page.reload()
    expect(page.locator("#matches > div > :first-child")).to_have_text(["sim:ETHUSD"])
    expect(page.locator("#change-token")).to_have_text("ann")
    page.click("#sign-out")
    expect(page.locator("#token-dialog")).to_be_visible()
    expect(page.locator("#bids")).not_to_contain_text(".")
    expect(page.locator("#matches > div")).to_have_count(0)
    assert page.evaluate("sessionStorage.length") == 0


def test_what_is_outside_the_token_says_so_and_a_new_grant_needs_no_reload(secured, visit):
    page = visit(secured.gateway, "instrument=sim:BTCUSD", excused=REFUSALS)
    secured.enter(page, "ann")
    outside = "sim:BTCUSD is outside the token of ann, which allows only sim:eth*"
    expect(page.locator("#reason")).to_have_text(outside)
    secured.keys("grant ann --allow sim:BTC*")
    expect_state(page, "live")
    secured.keys("revoke ann --allow sim:BTC*")
    expect(page.locator("#reason")).to_have_text(outside)
    page.click("#show-network")
    expect(page.locator("#network-error")).to_contain_text("admin right")
    secured.keys("grant ann --admin")
    expect(page.locator("#tree b")).to_have_text(["handler", "gateway"])
    expect(page.locator("#sessions td:nth-child(2)")).to_have_text(["ann"])


def test_a_token_that_allowed_no_instrument_opens_the_market_once_it_does(secured, visit):
    page = visit(secured.gateway, excused=REFUSALS)
    secured.enter(page, "ops")
    expect(page.locator("#reason")).to_contain_text("entitled to no instrument")
    expect(page.locator("#token-dialog")).to_be_hidden()
    secured.keys("grant ops --allow sim:*")
    expect_state(page, "live")


def test_the_tree_goes_with_the_right_to_see_it(secured, visit):
    page = visit(secured.gateway, "view=network", excused=REFUSALS)

    def sign_in():
        secured.enter(page, "ops")
        expect(page.locator("#tree b")).to_have_text(["handler", "gateway"])

    def expect_nothing():
        expect(page.locator("#network :is(td, li)")).to_have_count(0)

    sign_in()
    page.click("#change-token")
    secured.enter(page, "ann")
    expect_nothing()
    page.click("#sign-out")
    sign_in()
    page.click("#sign-out")
    expect_nothing()
    sign_in()
    secured.keys("revoke ops")
    expect_nothing()
    expect(page.locator("#token-reason")).to_contain_text("revoked")
