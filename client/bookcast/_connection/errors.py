"""Whose fault an exception is: a `Malformed` may be the relay's, or may wrap an error of a signal handler."""

from collections.abc import Callable
from typing import ParamSpec, TypeVar

from bookcast_core.protocol.wire import Malformed

P = ParamSpec("P")
T = TypeVar("T")


class BadMessage(ConnectionError):
    """The relay sent something that is not the protocol."""


def parsed(parse: Callable[P, T], *arguments: P.args, **options: P.kwargs) -> T:
    """Raises `BadMessage` only if the same input fails twice. Any other error goes on its way."""
    try:
        return parse(*arguments, **options)
    except Malformed as error:
        first = error
    try:
        parse(*arguments, **options)
    except Malformed as flaw:
        raise BadMessage(str(flaw)) from None
    raise first.__cause__ or first
