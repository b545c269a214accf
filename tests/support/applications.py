"""Applications on the virtual network, and what they and their relay have seen."""

from bookcast import Trade


def subscribed(world, *patterns, name="c", **spec):
    application = world.application(name, "r")
    application.subscribe(*patterns or ["x:*"], **spec)
    world.run(0.5)
    return application


def relay_counters(world):
    return world.hosts["r"].node.sessions.counters


def ids(application, instrument=None):
    return [int(trade.id) for trade in application.of(Trade, instrument)]


def writer(world, name="x:a"):
    world.hosts["h"].wake()
    return world.hosts["h"].node.publication.writers[name]


def trade_numbers(events):
    return [int(each.id) for each in events if isinstance(each, Trade)]


def are_consecutive(numbers):
    return numbers == list(range(numbers[0], numbers[0] + len(numbers)))
