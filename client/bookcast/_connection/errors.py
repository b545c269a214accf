"""How the SDK reports a relay that does not keep to the protocol."""

from collections.abc import Callable
from typing import ParamSpec, TypeVar

from bookcast_core.protocol.wire import Malformed

P = ParamSpec("P")
T = TypeVar("T")


class BadMessage(ConnectionError):
    """The relay sent something that is not the protocol."""


def parsed(parse: Callable[P, T], *arguments: P.args, **options: P.kwargs) -> T:
    try:
        return parse(*arguments, **options)
    except Malformed as flaw:
        raise BadMessage(str(flaw)) from None
