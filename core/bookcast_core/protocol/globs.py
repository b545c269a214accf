"""One pattern, and the names that it selects. Both are canonical.

A pattern selects a name that equals it, and every name that it matches as a glob. What else is listed never matters.
`re` is not used to match, as compiling a pattern of wide character ranges takes it a tenth of a second.
"""

import re
import sys
from bisect import bisect_right
from typing import Final

_WILDCARDS: Final = re.compile(r"(\*+|\?|\[(?:!.|[^!])[^\]]*\])", re.DOTALL)
_RANGES: Final = re.compile("(.)(?:-(.))?", re.DOTALL)


def is_glob(pattern: str) -> bool:
    return "*" in pattern or "?" in pattern or "[" in pattern


class Glob:
    __slots__ = ("_automaton", "_by_prefix", "literal", "literals", "text")

    def __init__(self, text: str) -> None:
        parts = _WILDCARDS.split(text)
        self.text = text
        self.literals = parts[::2]  # The text before, between and after the wildcards. Any may be empty.
        self.literal = max(self.literals, key=len)  # every selected name contains it
        self._by_prefix = len(parts) == 3 and parts[1][0] == "*" and not parts[2]
        self._automaton: _Automaton | None = None  # most globs of a large set never meet a name that needs it

    def selects(self, name: str) -> bool:
        literals = self.literals
        if not name.startswith(literals[0]):
            return False
        if self._by_prefix or name == self.text:
            return True
        if len(literals) == 1 or self.literal not in name or not name.endswith(literals[-1]):
            return False
        if self._automaton is None:
            self._automaton = _Automaton(self.text)
        return self._automaton.accepts(name)


class _Automaton:
    """Shift-and matching: one step for each character of a name, whatever the glob.

    Bit n of the state is set while the name so far can match the glob's first n characters, not counting stars.
    """

    __slots__ = ("_bounds", "_final", "_masks", "_stars")

    def __init__(self, text: str) -> None:
        ranges: list[tuple[int, int, int]] = []  # first code point, the one after the last, and the bit that accepts
        bit, negated, self._stars = 1, 0, 0
        for index, part in enumerate(_WILDCARDS.split(text)):
            if index % 2 == 0:
                for character in part:
                    bit <<= 1
                    ranges.append((ord(character), ord(character) + 1, bit))
            elif part[0] == "*":
                self._stars |= bit
            else:
                bit <<= 1
                members = part[1:-1]
                if part == "?" or members[0] == "!":
                    negated, members = negated | bit, members[1:]
                ranges += [(ord(low), ord(high or low) + 1, bit) for low, high in _RANGES.findall(members)]
        self._final = bit
        self._bounds = sorted({sys.maxunicode + 1, *(bound for each in ranges for bound in each[:2])})
        masks = [0] * (len(self._bounds) + 1)
        for low, end, bit in ranges:
            for index in range(bisect_right(self._bounds, low), bisect_right(self._bounds, end)):
                masks[index] |= bit
        self._masks = [mask ^ negated for mask in masks]

    def accepts(self, name: str) -> bool:
        state, stars, bounds, masks = 1, self._stars, self._bounds, self._masks
        for code in map(ord, name):
            state = (state << 1) & masks[bisect_right(bounds, code)] | state & stars
            if not state:
                return False
        return state & self._final != 0
