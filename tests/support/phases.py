"""Phases that a handler `h` and its `standby` hear at different times."""

from bookcast import Phase, TradeGap
from bookcast_core.freshness import MS, SECOND

STAMPS = {
    "equal": lambda happened, heard: happened,
    "earlier": lambda happened, heard: happened - 700 * MS,
    "later": lambda happened, heard: happened + 700 * MS,
    "on arrival": lambda happened, heard: heard,
}
DAY = ["pre-market", "opening-auction", "open", "halted", "auction", "paused", "closing-auction", "closed"]


def publish(world, handler, phase, delay_s=0, stamp=STAMPS["equal"]):
    happened = world.now

    def hear():
        host = world.hosts[handler]
        host.node.publication.writers["x:a"].phase(phase, stamp(happened, world.now), world.now)
        host.wake()

    world.at(happened + round(delay_s * SECOND) + 2 * MS, hear)


def check_recurring(world, venue, rng, delays_s, dies, trade_chance, read):
    """Two phases take turns, stamped on arrival, and a host dies among them. `read` gives what the reader then has."""
    truth, number_by_stamp = (["halted", "open"] * 4)[: rng.randint(3, 8)], {}
    world.at(world.now + round((delays_s[0] + rng.uniform(1, 2 * len(truth))) * SECOND), world.hosts[dies].kill)
    for number, phase in enumerate(truth):

        def stamp(happened, heard, number=number):
            number_by_stamp[heard] = number
            return heard

        for handler, delay_s in zip(("h", "standby"), delays_s):
            publish(world, handler, phase, delay_s, stamp)
        world.run(rng.uniform(0.5, 3))
        if trade_chance and rng.random() < trade_chance:
            venue.trade("A")
            world.run(0.1)
    world.run(95)
    last, warned = -1, False
    for event in read():
        if isinstance(event, Phase):
            number = number_by_stamp[event.ts_event]
            assert number == last + 1 or (warned and number > last)
            last, warned = number, False
        warned |= isinstance(event, TradeGap)
    assert last == len(truth) - 1 or warned
    assert truth[last] == truth[-1]
