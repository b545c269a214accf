"""`host:port`, as people type it."""

from typing import Final, NamedTuple

HANDLER_DEFAULT: Final = "127.0.0.1:7300"
RELAY_DEFAULT: Final = "127.0.0.1:7400"
GATEWAY_DEFAULT: Final = "127.0.0.1:7500"


class Address(NamedTuple):
    host: str
    port: int

    @classmethod
    def parse(cls, text: str) -> "Address":
        host, _, port = text.strip().lower().removeprefix("tcp://").rpartition(":")
        bracketed = host.startswith("[") and host.endswith("]")
        name = host[1:-1] if bracketed else host
        allowed = ":.%" if bracketed else "-._*"
        plain = name.isascii() and all(character.isalnum() or character in allowed for character in name)
        if not (name and plain and port.isascii() and port.isdigit() and len(port) <= 5 and int(port) <= 65535):
            raise ValueError(f"{text!r} is not an address: write host:port, such as {RELAY_DEFAULT}")
        return cls(name, int(port))

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"
