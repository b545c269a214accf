"""What a gateway will hold, beyond what any relay will. Each field is also an option of `bookcast gateway`."""

from dataclasses import dataclass

from bookcast_relay.limits import Limits, limit


@dataclass(frozen=True, slots=True)
class GatewayLimits(Limits):
    role = "gateway"

    request_bytes: int = limit(256 << 10, "Bytes in one message from a client.", 64 << 10)
    request_rate: int = limit(100, "Messages a second from a client, beyond one for each that it is sent.")
    strangers: int = limit(2_000, "Connections that have not said hello; past it, the oldest is closed.")
    hello_seconds: int = limit(10, "Seconds for which a connection may go without saying hello.")
    unread_bytes: int = limit(16 << 20, "Bytes that wait for one client's socket.", 64 << 10)
