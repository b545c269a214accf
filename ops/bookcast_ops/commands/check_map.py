from collections.abc import Iterator
from decimal import Decimal

import click

from bookcast_core.book.numbers import to_decimal
from bookcast_core.book.replica import Replica
from bookcast_core.feed import Feed, Instrument
from bookcast_core.protocol.subscription import canonical
from bookcast_core.transport.address import Address
from bookcast_ops import Failure
from bookcast_ops.commands.options import ADDRESS, Finite, key_option
from bookcast_ops.monitor import probe
from bookcast_ops.monitor.problems import describe_stale
from bookcast_ops.runtime.logs import printable


@click.command("check-map")
@click.argument("primary", type=ADDRESS)
@click.argument("standby", type=ADDRESS)
@click.option("--tolerance", type=Finite(0), default=1.0, metavar="PERCENT", help="How far two mid prices may differ.")
@key_option
def command(primary: Address, standby: Address, tolerance: float) -> None:
    """Check that a running standby can stand in for a primary: the same feed and names, at about the same prices."""
    ours, theirs = probe.load_feeds(primary), probe.load_feeds(standby)
    if not ours:
        raise Failure(f"{primary} serves no feed")
    problems = []
    for name, feed in ours.items():
        if name not in theirs:
            problems.append(f"the standby has no feed named {name}: start it with --feed {name}")
        elif theirs[name].source != feed.source:
            problems.append(f"the standby's {name} is {theirs[name].source}, and the primary's is {feed.source}")
        else:
            problems += _compare(feed, theirs[name], Decimal(str(tolerance)))
    for role, address in (("primary", primary), ("standby", standby)):
        stale = (feed for feed in probe.status(address)["feeds"] if feed["stale"] and feed["name"] in ours)
        problems += [f"not every price was compared: on the {role}, {describe_stale(feed)}" for feed in stale]
    for problem in problems:
        click.echo(printable(problem))
    if problems:
        raise SystemExit(1)
    click.echo(f"the standby covers all {sum(len(feed.instruments) for feed in ours.values())} instruments")


def _compare(primary: Feed[Replica], standby: Feed[Replica], tolerance: Decimal) -> Iterator[str]:
    others = {canonical(instrument.name): instrument for instrument in standby.instruments}
    for instrument in primary.instruments:
        name, other = instrument.name, others.get(canonical(instrument.name))
        if other is None:
            yield f"{name}: the standby lacks it"
            continue
        mid, other_mid = _mid(instrument), _mid(other)
        if mid is not None and other_mid is None:
            yield f"{name}: the standby has no two-sided book ({other.book.fields.get('reason') or 'a side is empty'})"
        elif mid is not None and other_mid is not None and abs(mid - other_mid) * 100 > abs(mid) * tolerance:
            yield f"{name}: the mid is {mid:f} on the primary and {other_mid:f} on the standby"
        for size in ("tick", "lot"):
            steps = [to_decimal(each.definition[size]) for each in (instrument, other) if each.definition.get(size)]
            if len(set(steps)) > 1:
                yield f"{name}: the {size} is {steps[0]:f} on the primary and {steps[1]:f} on the standby"


def _mid(instrument: Instrument[Replica]) -> Decimal | None:
    book = instrument.book
    prices = [book.scale.level(key, size)[0] for key, size in zip(*book.levels.columns(1))]
    return sum(prices, Decimal(0)) / 2 if len(prices) == 2 else None
