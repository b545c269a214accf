"""The two stand-in venues play one market."""

from decimal import Decimal
from itertools import groupby, islice

from bookcast_handler.venue import Print
from bookcast_ops.standin.multicast.orders import OrderFlow
from bookcast_ops.standin.websocket.scripts import Simulation


def test_a_seed_trades_the_same_volume_at_the_same_prices_on_both_stand_ins():
    flow = OrderFlow(["AAA"], 7)
    for _ in range(5000):
        flow.next()
    steps = islice(Simulation(["AAA"], 7, 100, 0), 2000)
    prints = [message for step in steps for message in step.messages if isinstance(message, Print)]
    expected = by_price((1000 + Decimal(each.price), 100 * Decimal(each.size)) for each in prints)[:-1]
    traded = by_price((Decimal(price) / 10_000, shares) for _, _, price, shares in flow.tape)
    assert len(expected) > 100
    assert traded[: len(expected)] == expected


def test_orders_add_up_to_an_uncrossed_book_after_every_event_and_across_restarts():
    flow = OrderFlow(["AAA"], 7)
    for number in range(3000):
        flow.next()
        if number % 301 == 0:
            flow.clear()
        levels = flow.levels["AAA"]
        assert levels == {level: sum(order.shares for order in queue) for level, queue in flow.orders["AAA"].items()}
        bids, asks = ([price for selling, price in levels if selling == side] for side in (False, True))
        assert not (bids and asks) or max(bids) < min(asks)


def by_price(trades):
    """One taker's trade may meet several orders, so consecutive trades at a price are added up."""
    return [(price, sum(size for _, size in run)) for price, run in groupby(trades, lambda trade: trade[0])]
