"""What overlapping subscriptions add up to, kept up in logarithmic time as they come and go."""

from typing import NamedTuple

from bookcast_core.protocol.subscription import SubscriptionSpec, merge


class Demand(NamedTuple):
    spec: SubscriptionSpec
    since_ns: int  # The application asked at this time, however long it then took to connect.

    def plus(self, other: "Demand") -> "Demand":
        """A tape starts when trades were first asked for, whatever was asked for before that."""
        starts = [each.since_ns for each in (self, other) if each.spec.trades >= self.spec.trades | other.spec.trades]
        return Demand(self.spec if self.spec == other.spec else merge((self.spec, other.spec)), min(starts))


class Demands(NamedTuple):
    """An immutable digital search tree of demands by key. Each bit of a key picks the branch at one level."""

    key: int
    own: Demand
    total: Demand  # This is the sum of this node's demand and all those below it.
    left: "Demands | None" = None
    right: "Demands | None" = None


def put(node: Demands | None, key: int, demand: Demand | None, level: int = 0) -> Demands | None:
    """The tree with `key` given that demand, or with None, removed."""
    if node is None:
        return Demands(key, demand, demand) if demand else None
    node_key, own, _, left, right = node
    if key == node_key and demand:
        own = demand
    else:
        if key == node_key:
            child = left or right
            if child is None:
                return None
            key = node_key = child.key  # A child's key is valid here too, so it moves up and is removed below.
            own = child.own
        if key >> level & 1:
            right = put(right, key, demand, level + 1)
        else:
            left = put(left, key, demand, level + 1)
    total = own
    for branch in left, right:
        if branch:
            total = total.plus(branch.total)
    return Demands(node_key, own, total, left, right)
