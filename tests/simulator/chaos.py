"""A seed's worth of faults, then healing, and a check that everyone converges."""

from bookcast import TradeGap
from bookcast_core.freshness import MS, SECOND
from simulator.network import Route
from simulator.vendors import STAMPS
from simulator.world import World, require

HANDLERS = "h1", "h2"
WRONG_STAMPS = -3600 * SECOND, -60 * SECOND, -8 * SECOND, 60 * SECOND, 365 * 86_400 * SECOND
UPSTREAMS = {"r1": ("h1", "h2"), "r2": ("h2", "h1"), "r3": ("r1", "r2")}
WANTS = (
    {},
    {"depth": 1},
    {"depth": 3, "interval": 0.2},
    {"interval": 0.3},
    {"every_update": True},
    {"depth": 60},
    {"trades": False},
    {"books": False},
    {"bars": [1, 3]},
    {"bars": 2, "books": False, "trades": False},
)


class Chaos:
    def __init__(self, seed, trace=lambda text: None):
        self.world = world = World(seed)
        self.random = rng = world.random
        self.trace = trace
        self.gentle = seed % 4 == 0  # one failure at a time, with a spare for it: no gap is excused
        self.log_bytes = 1 << 24 if self.gentle else rng.choice((6_000, 40_000, 1 << 24))
        self.venue = world.venue("ABC")
        self.venue.wall_ns = 1_767_225_600 * SECOND
        self.venue.wrong_stamps = WRONG_STAMPS if rng.random() < 0.3 else ()
        self.lag_ns_max = rng.choices((150 * MS, 4 * SECOND, 30 * SECOND), (13, 5, 2))[0]
        self.heartbeat_ns = rng.choice((250 * MS, SECOND))
        self.vendors = self.choose_vendors()
        trace(f"vendors {self.vendors}, wrong stamps {bool(self.venue.wrong_stamps)}")
        rate = rng.choice((5, 20, 40)) if self.lag_ns_max < 30 * SECOND else 5
        self.early = self.lag_ns_max > SECOND  # so that a handler that is behind has something to hear
        if self.early:
            self.venue.keep_busy(rate)
            world.run(self.lag_ns_max / SECOND)
        for name in (*HANDLERS, *UPSTREAMS):
            self.start(name)
        world.run(0.3)
        self.applications = {}
        for index in range(3):
            application = world.application(
                f"c{index}", *rng.sample(list(UPSTREAMS), 2 if self.gentle else rng.randint(1, 3))
            )
            self.applications[application] = spec = rng.choice(WANTS)
            application.subscribe("x:*", **spec)
        world.run(0.2)
        if not self.early:
            self.venue.keep_busy(rate)

    def choose_vendors(self):
        """How each handler names and stamps trades. With neither ids nor stamps in common, nothing joins two tapes."""
        rng = self.random
        if not self.gentle and rng.random() < 0.15:
            ids = rng.sample(("counted", "its own words", "its own counter"), 2)
            stamps = rng.choices([each for each in STAMPS if each != "on arrival"], k=2)
        else:
            ids = [rng.choice(("counted", "counted", "opaque"))] * 2
            stamps = rng.choices(list(STAMPS), k=2) if rng.random() < 0.5 else ["the venue's"] * 2
        return {name: {"ids": ids[index], "stamps": stamps[index]} for index, name in enumerate(HANDLERS)}

    def start(self, name):
        if name in UPSTREAMS:
            self.world.relay(name, *UPSTREAMS[name], log_bytes=self.log_bytes)
        else:
            lag_ns = 1000 + self.random.choice((0, self.random.randrange(self.lag_ns_max), self.lag_ns_max))
            self.trace(f"{name} is {lag_ns / SECOND:.3f} s behind the venue")
            options = self.vendors[name] | {"lag_ns": lag_ns, "heartbeat_ns": self.heartbeat_ns}
            self.world.handler(name, self.venue, self.log_bytes, **options)

    def run(self):
        world, rng = self.world, self.random
        faults = [self.crash, self.stall, self.partition, self.loss, self.delay, self.drain, self.sleep, self.reset]
        faults.append(self.stall_venue)
        if self.gentle:
            rng.choice(faults)(rng.uniform(0.1, 3))
            world.run(4)
        else:
            for _ in range(rng.randint(2, 7)):
                harsh = [self.cut_off, self.blackout, self.freeze_venue, self.resubscribe, self.list_symbol]
                rng.choice(faults + harsh)(rng.uniform(0.1, 3))
                world.run(rng.uniform(0, 1.2))
            world.run(3)
        self.converge()

    def converge(self):
        world, venue = self.world, self.venue
        self.trace("healing")
        for route in world.routes.values():
            vars(route).update(vars(Route()))
        venue.open = False
        world.run_until(lambda: all(host.alive and not host.frozen for host in world.hosts.values()), 15)
        try:
            world.run(0.5)
            self.trade_until_converged()
        except TimeoutError:
            states = {each.host.name: (spec, each.books, each.last_trade) for each, spec in self.applications.items()}
            require(False, f"no convergence: {states}")
        for application in self.applications:
            application.check_bars()
        for application in self.applications if self.gentle else ():
            # A handler that is ahead may have begun after trades that the other has yet to hear of.
            gaps = [] if self.early else application.of(TradeGap)
            require(not gaps, f"a single failure lost trades: {gaps}")
            for name, last in application.last_trade.items() if not self.early else ():
                count = len(application.had[name])
                require(count == last, f"{name}: {count} of {last} trades came")

    def trade_until_converged(self):
        """A tape that cannot be joined goes on only from a trade that is surely later, so there must be one."""
        world, venue = self.world, self.venue
        venue.wrong_stamps = ()
        for patience in (2, 6, 50, 15):
            for symbol in venue.symbols:
                venue.trade(symbol)
            until_ns = world.now + self.lag_ns_max + patience * SECOND
            while world.now < until_ns:
                world.run(0.1)
                if all(map(self.has_converged, self.applications)):
                    return
        raise TimeoutError

    def has_converged(self, application):
        spec, venue = self.applications[application], self.venue
        tape_is_whole = all(
            application.last_trade.get(f"x:{symbol}") == len(venue.trades[symbol]) for symbol in venue.symbols
        )
        return (not spec.get("books", True) or application.is_current(venue)) and (
            not spec.get("trades", True) or tape_is_whole
        )

    def later(self, seconds, action):
        self.world.at(self.world.now + round(seconds * SECOND), action)

    def node(self, fault, names=(*HANDLERS, *UPSTREAMS)):
        name = self.random.choice(names)
        self.trace(f"{fault} {name}")
        return self.world.hosts[name]

    def route(self, fault):
        names = self.random.choice(sorted(self.world.routes))
        self.trace(f"{fault} between {names}")
        return self.world.routes[names]

    def revive(self, host):
        if host.alive:
            self.later(0.1, lambda: self.revive(host))
        elif self.world.hosts[host.name] is host:
            self.trace(f"restart {host.name}")
            self.start(host.name)

    def crash(self, seconds):
        host = self.node("crash")
        host.kill()
        self.later(seconds, lambda: self.revive(host))

    def drain(self, seconds):
        host = self.node("drain")
        host.node.stop()
        self.later(seconds, lambda: self.revive(host))

    def stall(self, seconds):
        host = self.node("stall")
        host.freeze()
        self.later(seconds, host.thaw)

    def blackout(self, seconds):
        """No spare to turn to."""
        names = self.random.choice((HANDLERS, tuple(UPSTREAMS)))
        self.trace(f"stall all of {names}")
        for host in map(self.world.hosts.get, names):
            host.freeze()
            self.later(seconds + self.random.uniform(1, 3), host.thaw)

    def reset(self, seconds):
        self.node("reset the connections of").drop_connections()

    def cut_off(self, seconds):
        source = self.node("cut the venue from", HANDLERS).source
        source.disconnect()
        self.later(seconds, source.reconnect)

    def stall_venue(self, seconds):
        source = self.node("stall the venue's stream to", HANDLERS).source
        source.stall()
        self.later(seconds, source.resume)

    def freeze_venue(self, seconds):
        """Every handler hears nothing, and is told nothing."""
        self.trace("freeze the venue")
        for source in (self.world.hosts[name].source for name in HANDLERS):
            source.stall()
            self.later(seconds + 2, source.resume)

    def partition(self, seconds):
        route = self.route("partition")
        route.cut = True
        self.later(seconds, lambda: setattr(route, "cut", False))

    def loss(self, seconds):
        route = self.route("loss")
        route.stream_loss = self.random.choice((0.05, 0.5, 1))
        self.later(seconds, lambda: setattr(route, "stream_loss", 0))

    def delay(self, seconds):
        route = self.route("delay")
        route.delay_ns, route.bytes_per_second = self.random.randrange(400 * MS), self.random.choice((None, 3000))
        self.later(seconds, lambda: vars(route).update(delay_ns=MS, bytes_per_second=None))

    def sleep(self, seconds):
        application = self.random.choice(list(self.applications))
        self.trace(f"{application.host.name} sleeps")
        application.sleep()
        self.later(seconds, application.wake)

    def resubscribe(self, seconds):
        """An overlapping subscription comes and goes."""
        application = self.random.choice(list(self.applications))
        spec = self.random.choice([each for each in WANTS if each.get("books", True)]) | {"trades": False}
        if self.applications[application].get("books", True):
            self.trace(f"{application.host.name} also wants {spec}")
            close = application.subscribe(self.random.choice(("x:A", "x:*")), **spec)
            self.later(seconds, close)

    def list_symbol(self, seconds):
        self.trace("a new listing")
        self.venue.update(f"N{len(self.venue.symbols)}", [("99", "1")], [("101", "1")])
