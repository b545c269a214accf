"""A symbol map: the names under which a standby on another vendor publishes its symbols."""

import re
from pathlib import Path

from bookcast_core.auth.credentials import read_text
from bookcast_core.protocol.subscription import canonical

_SEPARATOR = re.compile(r"\s*[,;=\t]\s*|\s+")


def read_symbol_map(path: Path) -> dict[str, str]:
    """Each line is a symbol and its `venue:SYMBOL`. Returns the names by canonical symbol, or raises ValueError."""
    names: dict[str, str] = {}
    taken: set[str] = set()
    for number, line in enumerate(read_text(path).splitlines(), 1):
        cells = [text for cell in _SEPARATOR.split(line.strip()) if (text := cell.strip('"'))]
        if not cells or cells[0].startswith("#"):
            continue
        if len(cells) != 2 or not all(cells[1].partition(":")):
            raise ValueError(f"{path}, line {number}: expected a symbol and a name, like 'XBT/USD, binance:BTCUSDT'")
        symbol, name = canonical(cells[0]), cells[1]
        if names.get(symbol) == name:
            continue
        if symbol in names or canonical(name) in taken:
            raise ValueError(f"{path}, line {number}: {cells[0] if symbol in names else name} is mapped twice")
        names[symbol] = name
        taken.add(canonical(name))
    if not names:
        raise ValueError(f"{path} maps no symbol")
    return names
