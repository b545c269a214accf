import click

from bookcast_core.transport.address import Address
from bookcast_ops import Failure
from bookcast_ops.commands.options import Survey, tree_options
from bookcast_ops.monitor.problems import describe_stale
from bookcast_ops.monitor.verify import compare
from bookcast_ops.runtime.logs import printable


@click.command("verify")
@tree_options
def command(survey: Survey) -> None:
    """Compare every relay's books with its handler's, at equal sequences. Exits 1 unless all are live and equal."""
    reports = survey(0)
    handlers = {each["node"]: each for each in reports if each["role"] == "handler" and not each["down"]}
    results = [(False, f"{each['name']} {each['down']}") for each in reports if each["down"]]
    for relay in (each for each in reports if each["role"] == "relay" and not each["down"]):
        results += [] if relay["feeds"] else [(False, f"relay {relay['address']} has no feed")]
        for feed in relay["feeds"]:
            who = f"relay {relay['address']}, {feed['name']}"
            try:
                if feed["stale"] and feed["stale"] == feed["instruments"]:
                    raise Failure(describe_stale(feed))
                if feed["epoch"] not in handlers:
                    raise Failure("its handler cannot be reached")
                above, below = (Address.parse(each["reached_at"]) for each in (handlers[feed["epoch"]], relay))
                found = compare(above, below, feed["name"])
                results += [(found.passed, f"{who}: {line}") for line in found.lines()]
            except Failure as error:
                results.append((False, f"{who}: nothing was compared: {error}"))
    for _, text in results:
        click.echo(printable(text))
    if not results:
        raise Failure("there is no relay to compare")
    raise SystemExit(int(not all(equal for equal, _ in results)))
