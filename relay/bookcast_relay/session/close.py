"""How any part of a relay ends a session."""

from bookcast_core.protocol.wire import CloseReason


class Close(Exception):
    def __init__(self, reason: CloseReason, detail: str, retry_ms: int = 0) -> None:
        super().__init__(detail)
        self.reason = reason
        self.retry_ms = retry_ms


def over_limit(detail: str) -> Close:
    return Close(CloseReason.LIMIT_EXCEEDED, detail)
