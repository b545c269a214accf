"""The Network view says what `bookcast check` says, calls each node what it is, and admits its age."""

import re
import signal

from playwright.sync_api import expect

from bookcast_ops.runtime.processes import NodeProcess
from support.realtime import bookcast, wait_for


def test_a_standby_is_labelled_and_its_problems_are_checks(handler, visit):
    with (
        NodeProcess("handler", "sim", "BTCUSD", "--rate", 20) as standby,
        NodeProcess("gateway", "--upstream", handler.address, "--upstream", standby.address) as gateway,
    ):
        page = visit(gateway, "view=network")
        problems = page.locator("#problems li")

        def row(node):
            return page.locator("#tree tr", has=page.locator(".node", has_text=node.address))

        def agrees_with_check():
            said = bookcast("check", handler.address, "--timeout", 30).stdout
            return f" - {'; '.join(problems.all_text_contents())} |" in said

        expect(row(standby).locator("b")).to_have_text("standby handler")
        expect(row(gateway).locator(".node")).to_have_text(f"gateway {gateway.address}")
        expect(row(standby).locator(".badge")).to_have_text("symbols differ")
        expect(page.locator("#tree-summary")).to_have_text("2 of 3 nodes well")
        wait_for(agrees_with_check)
        standby.process.kill()
        expect(row(gateway).locator(".badge")).to_have_text("no standby")
        expect(row(standby).locator("b")).to_have_text("handler")
        expect(problems).to_contain_text([f"handler {standby.address} is unreachable"])
        expect(page.locator("#tree-summary")).to_have_text("1 of 3 nodes well")
        wait_for(agrees_with_check)


def test_each_tab_is_a_session_with_a_name_of_its_own(gateway, visit):
    pages = [visit(gateway, "view=network") for _ in range(2)]
    names = sorted(page.text_content("#session") for page in pages)
    assert names[0] != names[1]
    wait_for(lambda: sorted(pages[1].locator("#sessions td:first-child").all_text_contents()) == names)


def test_an_old_tree_does_not_pass_for_the_present(gateway, visit):
    page = visit(gateway, "view=network", excused="WebSocket|net::ERR_")
    expect(page.locator("#tree .badge")).to_have_text(["well", "well"])
    for stop, cause in (signal.SIGSTOP, "does not answer"), (signal.SIGKILL, "is unreachable"):
        gateway.process.send_signal(stop)
        expect(page.locator("#network-error")).to_have_text(re.compile(f"gateway {gateway.address} {cause}.* ago"))
        expect(page.locator("#tree .badge")).to_have_text(["unknown", "unknown"])
        expect(page.locator("#tree-summary")).to_be_empty()
