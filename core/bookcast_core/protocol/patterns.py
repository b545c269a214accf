"""Many patterns against one name, and one pattern against many names. All are canonical."""

from bisect import bisect_left, bisect_right
from collections.abc import Collection, Hashable, Iterable, Iterator
from typing import Final, Generic, TypeVar

from bookcast_core.protocol.globs import Glob, is_glob

_GRAM_CHARACTERS: Final = 6
_EDGE: Final = "\n"  # stands for either end of a name
_FEW_GRAMS: Final = 32  # up to this many, it is quicker to look for each in the name than to cut the name up
_BLOCK_NAMES: Final = 128

T = TypeVar("T", bound=Hashable)


def select(pattern: str, names: Collection[str]) -> list[str]:
    """The names that a pattern selects. A glob scans them all, so keep a `NameIndex` to ask often."""
    if is_glob(pattern):
        return list(filter(Glob(pattern).selects, names))
    return [pattern] if pattern in names else []


class PatternIndex(Generic[T]):
    """Items, each under a pattern. A name finds those that select it without trying every pattern.

    Each glob is filed under one gram: a short piece of its literal text, which any name that it selects must contain.
    It takes the gram that the fewest others have taken, so a shared prefix or a leading wildcard costs nothing.
    """

    def __init__(self, entries: Iterable[tuple[str, T]] = ()) -> None:
        self._items: dict[str, dict[T, None]] = {}
        self._gram_of: dict[str, str] = {}
        self._globs: dict[str, dict[str, Glob]] = {}  # by gram, then by pattern
        for pattern, item in entries:
            self.add(pattern, item)

    def __len__(self) -> int:
        """The number of different patterns."""
        return len(self._items)

    def add(self, pattern: str, item: T) -> None:
        if pattern not in self._items and is_glob(pattern):
            glob = Glob(pattern)
            gram = self._gram_of[pattern] = min(_grams(glob), key=lambda each: len(self._globs.get(each, ())))
            self._globs.setdefault(gram, {})[pattern] = glob
        self._items.setdefault(pattern, {})[item] = None

    def discard(self, pattern: str, item: T) -> None:
        items = self._items.get(pattern, {})
        items.pop(item, None)
        if not items:
            self._items.pop(pattern, None)
            if (gram := self._gram_of.pop(pattern, None)) is not None:
                del self._globs[gram][pattern]
                if not self._globs[gram]:
                    del self._globs[gram]

    def under(self, pattern: str) -> Collection[T]:
        """The items of exactly this pattern."""
        return self._items.get(pattern, ())

    def selecting(self, name: str) -> list[T]:
        """The items of every pattern that selects a name."""
        found = list(self.under(name))
        for glob in self.candidates(name):
            if glob.selects(name):
                found += self._items[glob.text]
        return found

    def selects(self, name: str) -> bool:
        return name in self._items or any(glob.selects(name) for glob in self.candidates(name))

    def candidates(self, name: str) -> list[Glob]:
        """The globs that may select a name, apart from one that equals it."""
        text, by_gram = f"{_EDGE}{name}{_EDGE}", self._globs
        if len(by_gram) <= _FEW_GRAMS:
            grams = [gram for gram in by_gram if gram in text]
        else:
            pieces = (text[at : at + size] for size in range(1, _GRAM_CHARACTERS + 1) for at in range(len(text)))
            grams = [gram for gram in dict.fromkeys(("", *pieces)) if gram in by_gram]
        return [glob for gram in grams for glob in by_gram[gram].values() if glob.text != name]


def _grams(glob: Glob) -> list[str]:
    """The longest first. A glob with no literal text has only the empty gram, which every name contains."""
    first, *inner, last = glob.literals if len(glob.literals) > 1 else (glob.text, "")
    literals = filter(None, (first and _EDGE + first, *inner, last and last + _EDGE))
    return [
        literal[at : at + _GRAM_CHARACTERS]
        for literal in sorted(literals, key=len, reverse=True)
        for at in range(max(len(literal) - _GRAM_CHARACTERS, 0) + 1)
    ] or [""]


class NameIndex:
    """A sorted set of names, in blocks. A glob reads only the blocks that have its prefix and its longest literal."""

    def __init__(self, names: Iterable[str] = ()) -> None:
        self._blocks: list[list[str]] = [[]]
        self._floors = [""]  # no name of a block is less than its floor, and every name of the blocks before it is
        self._texts: list[str | None] = [None]  # each block's names joined, once a glob has needed them
        for name in names:
            self.add(name)

    def __contains__(self, name: str) -> bool:
        return self._find(name)[2]

    def add(self, name: str) -> None:
        number, at, present = self._find(name)
        if present:
            return
        block = self._blocks[number]
        block.insert(at, name)
        self._texts[number] = None
        if len(block) >= 2 * _BLOCK_NAMES:
            self._blocks[number : number + 1] = block[:_BLOCK_NAMES], block[_BLOCK_NAMES:]
            self._floors.insert(number + 1, block[_BLOCK_NAMES])
            self._texts.insert(number + 1, None)

    def discard(self, name: str) -> None:
        number, at, present = self._find(name)
        if present:
            del self._blocks[number][at]
            self._texts[number] = None
            if number and not self._blocks[number]:
                del self._blocks[number], self._floors[number], self._texts[number]

    def select(self, pattern: str) -> list[str]:
        """The names that a pattern selects, in order."""
        return [name for page in self.pages(pattern) for name in page]

    def pages(self, pattern: str, after: str = "") -> Iterator[list[str]]:
        """`select`, from after a name, in steps of bounded cost. A page may be empty."""
        return (names for names, _ in self.scan(pattern, after))

    def scan(self, pattern: str, after: str = "") -> Iterator[tuple[list[str], int]]:
        """Each page, with the number of names that were tried for it.

        Names may come and go between pages. One that stays throughout is given exactly once.
        """
        if not is_glob(pattern):
            yield [pattern] if pattern > after and pattern in self else [], 1
            return
        glob = Glob(pattern)
        prefix = glob.literals[0]
        start: str | None = max(prefix, after + "\0")
        while start is not None and start.startswith(prefix):
            number, at, _ = self._find(start)
            block = self._blocks[number]
            text = self._texts[number] = self._texts[number] or _EDGE.join(block)
            start = self._floors[number + 1] if number + 1 < len(self._floors) else None
            if glob.literal in text:
                end = bisect_right(block, prefix, at, key=lambda name: name[: len(prefix)])
                yield list(filter(glob.selects, block[at:end])), end - at
            else:
                yield [], 0

    def _find(self, name: str) -> tuple[int, int, bool]:
        """The name's block, its place in that block, and whether it is present."""
        number = bisect_right(self._floors, name) - 1
        block = self._blocks[number]
        at = bisect_left(block, name)
        return number, at, at < len(block) and block[at] == name
