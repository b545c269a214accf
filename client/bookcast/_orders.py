"""Changes of subscription. Any thread or signal handler may place one, and the call in progress carries it out."""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass

from bookcast._connection.queries import Queries
from bookcast._receiver import Receiver
from bookcast._subscriptions import Pattern, Patterns
from bookcast_core.protocol.subscription import SubscriptionSpec, canonical, merge


@dataclass(eq=False, slots=True)
class Order:
    """One call of `subscribe`. It is placed once to open it, and again to close it."""

    texts: list[str]
    spec: SubscriptionSpec
    since_ns: int
    patterns: list[Pattern]  # The patterns that have been made from the texts so far.
    closed: bool = False


class Orders:
    def __init__(self, patterns: Patterns, receiver: Receiver, queries: Queries) -> None:
        self.waiting: deque[Order] = deque()
        self._patterns = patterns
        self._receiver = receiver
        self._queries = queries
        self._work: Iterator[bool] = iter(())

    def cancel(self, order: Order) -> None:
        order.closed = True
        self.waiting.append(order)

    def restart(self) -> None:
        """After an exception, the first order begins again."""
        self._work = iter(())

    def advance(self) -> None:
        """A short step of the first order that waits."""
        if not next(self._work, False):
            self._work = self._carry_out(self.waiting[0])

    def _carry_out(self, order: Order) -> Iterator[bool]:
        patterns, spec, closed = self._patterns, order.spec, order.closed
        # The rest of a want is the relay's concern, and leaving it out keeps the wants to be merged few.
        asks = SubscriptionSpec(spec.books, spec.trades, bars=spec.bars)
        changed: dict[str, None] = {}
        for number, text in enumerate(order.texts):
            if number == len(order.patterns):
                order.patterns.append(Pattern(next(patterns.ids), text, spec, order.since_ns, (canonical(text), asks)))
            pattern = order.patterns[number]
            if patterns.remove(pattern) if closed else patterns.put(pattern):
                changed[pattern.filed[0]] = None
            yield True
        done: set[str] = set()
        for text in changed:
            for page in self._receiver.names.get().pages(text):
                for key in page:
                    if key not in done:
                        done.add(key)
                        self._reconsider(key, None if closed else asks)
                        yield True
                yield True
        self.waiting.popleft()
        self._work = iter(())
        yield True

    def _reconsider(self, key: str, added: SubscriptionSpec | None) -> None:
        tracked = self._receiver.tracked[key]
        if asked := merge((tracked.asked, added)) if added else self._patterns.asked_for(key):
            tracked.ask(asked)
        else:
            self._queries.forget_bookmark(key)
            self._receiver.forget(key)
