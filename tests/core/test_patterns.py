import random
from fnmatch import fnmatchcase

import pytest

from bookcast_core.protocol.globs import Glob
from bookcast_core.protocol.patterns import NameIndex, PatternIndex, select
from bookcast_core.protocol.subscription import canonical, check_pattern, suggest

PARTS = [*"aabbc:-*?![]^\\.ς😀\n", "abcabca", "[a-c]", "[!b]", "[]a]", "[a-]", "[!]]", "*"]


def texts(rng, count, longest=5):
    return ["".join(rng.choices(PARTS, k=rng.randint(1, longest))) for _ in range(count)]


def selected(pattern, name):
    return pattern == name or fnmatchcase(name, pattern)


def test_a_pattern_selects_its_equal_and_its_matches_whatever_else_is_listed():
    names = ["d:a*", "d:a1", "d:x1", "d:x[1]"]
    assert select("d:a*", names) == NameIndex(names).select("d:a*") == ["d:a*", "d:a1"]
    assert select("d:x[1]", names) == NameIndex(names).select("d:x[1]") == ["d:x1", "d:x[1]"]
    assert PatternIndex((name, name) for name in names).selecting("d:x[1]") == ["d:x[1]"]


@pytest.mark.parametrize("seed", range(3))
def test_both_indexes_agree_with_fnmatch_as_entries_come_and_go(seed):
    rng = random.Random(seed)
    patterns = sorted(set(texts(rng, 20 if seed == 0 else 300)))
    names = sorted({*texts(rng, 900), *patterns[::3]})
    by_pattern, by_name = PatternIndex((each, each) for each in patterns), NameIndex(rng.sample(names, len(names)))
    for pattern in patterns[::4]:
        by_pattern.discard(pattern, pattern)
    for name in names[100:400]:
        by_name.discard(name)
    del patterns[::4], names[100:400]
    for name in names:
        expected = [pattern for pattern in patterns if selected(pattern, name)]
        assert (sorted(by_pattern.selecting(name)), by_pattern.selects(name)) == (expected, bool(expected))
    for pattern in patterns:
        expected, after = [name for name in names if selected(pattern, name)], rng.choice(names)
        assert by_name.select(pattern) == select(pattern, names) == expected
        assert [name for page in by_name.pages(pattern, after) for name in page] == [n for n in expected if n > after]


def test_a_name_that_stays_is_paged_once_while_others_come_and_go():
    rng, staying = random.Random(1), [f"d:{number:04}" for number in range(0, 6000, 3)]
    index, found = NameIndex(staying), []
    for page in index.pages("d:*"):
        found += page
        for _ in range(300):
            rng.choice([index.add, index.add, index.discard])(f"d:{rng.randrange(2000) * 3 + 1:04}")
    assert found == sorted(set(found))
    assert set(staying) <= set(found)


@pytest.mark.parametrize("shape", ["d:r{}-27[01]?-*", "*r{}-*", "d:*r{}-*", "?:r{}-2701-c", "*{}-2701-c"])
def test_a_name_is_tried_against_few_of_many_globs(shape):
    index = PatternIndex((shape.format(number), number) for number in range(1000, 6000))
    assert index.selecting("d:r1234-2701-c") == [1234]
    assert len(index.candidates("d:r1234-2701-c")) < 50


@pytest.mark.parametrize("pattern", ["d:s01234*", "*s01234*", "d:*01234"])
def test_a_glob_is_tried_against_few_of_many_names(pattern, monkeypatch):
    index, tried, selects = NameIndex(f"d:s{number:05}" for number in range(20_000)), [], Glob.selects
    monkeypatch.setattr(Glob, "selects", lambda glob, name: tried.append(name) or selects(glob, name))
    assert index.select(pattern) == ["d:s01234"]
    assert len(tried) <= 256


def test_globs_that_make_other_matchers_backtrack():
    assert not Glob("*a" * 99 + "[b]").selects("a" * 200)
    assert Glob("*a" * 99 + "?").selects("a" * 200)
    assert Glob("[a-\uffff]" * 40).selects("ж" * 40)


@pytest.mark.parametrize("name", ["x" * 200, "ß" * 200, "ﬃ" * 200, "αΐ" * 100, " " + "İ" * 200 + "\n"])
def test_the_limit_counts_a_name_as_written_and_admits_its_folded_form(name):
    assert check_pattern(name) == name
    assert check_pattern(canonical(name)) == canonical(name)
    for longer in (name.strip() + "x", canonical(name) + "x"):
        with pytest.raises(ValueError, match="1 to 200 characters"):
            check_pattern(longer)


def test_a_nested_pattern_is_refused_in_a_few_words():
    nested = []
    for _ in range(5000):
        nested = [nested]
    with pytest.raises(ValueError, match=r"not \[\[\[\.\.\.\]\]\]$"):
        check_pattern(nested)


@pytest.mark.parametrize("typed", ["btcusdt", "BTCUSTD", "d:TBCUSDT", "d:BTXUSDT"])
def test_a_suggestion_is_found_among_many_names(typed):
    names = [f"d:S{number}USDT" for number in range(100_000)]
    names.insert(77_777, "d:BTCUSDT")
    assert suggest(typed, names).startswith("did you mean d:BTCUSDT")
