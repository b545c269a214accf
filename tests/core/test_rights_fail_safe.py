"""A mistake in the grants never blocks a revocation, widens a right or locks everybody out."""

import itertools
import random

import pytest
from click.testing import CliRunner

from bookcast_core.auth.authenticator import Authenticator
from bookcast_core.auth.credentials import Credentials
from bookcast_core.auth.grants import Grant, load_grants
from bookcast_core.auth.reloading import covers
from bookcast_core.freshness import SECOND
from bookcast_core.protocol.globs import Glob
from bookcast_ops.cli import main

A, B, C, TOKEN = "a#" * 20, "b[" * 20, "c*" * 20, "sha256:" + "d" * 64
ALICE = f'[alice]\nkey = "{A}"\ninstruments = ["sim:*"]\n\n'
BOB = f'[bob]\nkey = "{B}"\ninstruments = ["x:a*", "y:*"]\nadmin = true\n\n'
CAROL = f'[carol]\nkey = "{C}"\nfollow = true\n\n'
DAVE = f'[dave]\ntoken = "{TOKEN}"\ninstruments = ["z:*"]\n'
WHOLE = ALICE + BOB + CAROL + DAVE

BOBS_SLIPS = {
    "a field's name": BOB.replace("instruments", "instrumnets"),
    "an unknown field": BOB + "folow = true\n",
    "a bad pattern": BOB.replace('"y:*"', '"y:*", 5, "*"'),
    "a bad value": BOB.replace("true", '"true"'),
    "an open bracket": BOB.replace('"y:*"]', '"y:*"'),
    "an open quote": BOB.replace('"y:*"]', '"y:*]'),
    "an open header": BOB.replace("[bob]", "[bob"),
    "an unopened header": BOB.replace("[bob]", "bob]"),
    "a capital": BOB.replace("true", "True"),
    "a repeated section": BOB + BOB,
    "a repeated setting": BOB + "admin = true\n",
    "a copied key": BOB + f'[eve]\nkey = "{B}"\ninstruments = ["*"]\nfollow = true\n',
    "an open string": BOB + 'note = """\n',
    "deep nesting": BOB + "note = " + "[" * 5000 + "\n",
    "a huge number": BOB + "note = " + "9" * 5000 + "\n",
}


class Node:
    def __init__(self, folder):
        self.path, self._seconds = folder / "grants.toml", itertools.count(1)
        self.path.write_text(WHOLE)
        self.authenticator = Authenticator(Credentials(*["k" * 40] * 4), self.path)
        self.before = self.authenticator.grants

    def reload(self, text=None):
        if text is not None:
            self.path.write_bytes(text.encode(errors="surrogateescape"))
        self.authenticator.reload_soon()
        self.cut_followers = any([self.authenticator.refresh(next(self._seconds) * SECOND) for _ in range(2)])  # noqa: C419
        return self.authenticator.grants

    def without(self, *secrets):
        return {secret: grant for secret, grant in self.before.items() if secret not in secrets}

    def keys(self, *arguments):
        return CliRunner().invoke(main, ["keys", *arguments, "--dir", str(self.path.parent)], catch_exceptions=False)


@pytest.fixture
def node(tmp_path):
    return Node(tmp_path)


@pytest.mark.parametrize("slip", BOBS_SLIPS)
def test_revocations_and_narrowings_take_effect_beside_a_broken_entry(node, slip):
    grants = node.reload(ALICE.replace("sim:*", "sim:btc*") + BOBS_SLIPS[slip])
    assert grants == {A: Grant("alice", ("sim:btc*",)), B: node.before[B]}
    assert node.cut_followers and "bob" in node.authenticator.alert
    assert node.reload(WHOLE) == node.before and node.authenticator.alert is None


@pytest.mark.parametrize("slip", BOBS_SLIPS)
def test_the_command_revokes_beside_a_broken_entry_and_the_entry_itself(node, slip):
    node.reload(ALICE + BOBS_SLIPS[slip] + CAROL + DAVE)
    assert node.keys("list").exit_code == node.keys("grant", "alice", "--admin").exit_code == 1
    for arguments in ["alice"], ["carol", "--follow"]:
        assert node.keys("revoke", *arguments).exit_code == 0
    assert node.keys("token", "dave").exit_code == 0
    grants = node.reload()
    assert A not in grants and TOKEN not in grants and (grants[B], grants[C]) == (node.before[B], Grant("carol"))
    assert node.keys("revoke", "bob").exit_code == 0
    assert B not in node.reload() and B not in node.path.read_text()


def test_a_stray_byte_hides_no_revocation(node):
    assert node.reload("# caf\udce9\n" + BOB + CAROL + DAVE) == node.without(A) and "UTF-8" in node.authenticator.alert
    assert node.keys("revoke", "bob").exit_code == 0 and node.reload() == node.without(A, B)


@pytest.mark.parametrize("lines", [[0], [1], [0, 1], [0, 1, 2, 3]])
@pytest.mark.parametrize("first", [True, False])
def test_commenting_out_a_header_or_a_key_revokes_it(node, lines, first):
    bob = "".join("# " * (number in lines) + line for number, line in enumerate(BOB.splitlines(keepends=True)))
    assert node.reload((bob + ALICE if first else ALICE + bob) + CAROL + DAVE) == node.without(B)


def test_a_token_whose_header_is_commented_out_does_not_join_the_entry_above(node):
    assert node.reload(WHOLE.replace("[dave]", "#[dave]")) == node.without(TOKEN) and "dave" in node.authenticator.alert


def test_a_broken_entry_loses_what_it_no_longer_claims(node):
    narrowed = BOB.replace('"x:a*", "y:*"', '"x:ab*", "w:*"').replace("admin = true", "# admin = true\nnote")
    assert node.reload(ALICE + narrowed)[B] == Grant("bob", ("x:ab*",))
    assert node.reload(ALICE + BOB.replace(B, B[1:])) == {A: node.before[A]}


def test_a_sound_entry_gains_rights_only_while_the_file_is_toml(node):
    wider = ALICE.replace("sim:*", "*")
    assert node.reload(wider + BOBS_SLIPS["a capital"])[A] == node.before[A]
    assert node.reload(wider + BOBS_SLIPS["a field's name"])[A] == Grant("alice", ("*",))


@pytest.mark.parametrize(
    "text",
    ["", " \r\n\t\n", "\ufeff", "# keys\n", "\0" * 300, "<html>502</html>", ALICE + "\0" * 99, WHOLE[:70], WHOLE[:-3]],
    ids=lambda text: repr(text[-12:]),
)
def test_a_file_that_is_empty_or_cut_short_is_a_mistake(node, text):
    assert node.reload(text) == node.before and "the old ones stand" in node.authenticator.alert
    assert node.reload(ALICE + BOB + CAROL.rstrip()) == node.without(TOKEN) and node.authenticator.alert is None


def test_the_last_key_can_be_revoked_and_a_later_emptying_is_still_a_mistake(node):
    for name in ("alice", "bob", "carol", "dave"):
        assert node.keys("revoke", name).exit_code == 0
    assert node.reload() == {} == load_grants(node.path) and node.authenticator.alert is None
    node.keys("new", "erin", "--token", "--admin")
    [erin] = node.reload().values()
    assert list(node.reload(node.path.read_text().partition("[")[0]).values()) == [erin]


def test_no_slip_that_spoils_the_file_widens_a_right_or_saves_a_deleted_key(node):
    rng, names = random.Random(1), ["sim:a", "x:a", "x:b", "y:a", "z:a", "w:a"]
    for _ in range(300):
        text, at = BOB + CAROL + DAVE, rng.randrange(len(BOB + CAROL))
        node.reload(WHOLE)
        grants = node.reload(text[:at] + rng.choice(["", *"\"'[]#=\n,x\\"]) + text[at + rng.randrange(2) :])
        assert A not in grants
        for secret, grant in grants.items() if node.authenticator.alert else ():
            had = node.before[secret]
            assert grant.follow <= had.follow and grant.admin <= had.admin
            assert all(grant.allows(name) <= had.allows(name) for name in names)


def test_a_pattern_covers_another_only_if_it_selects_all_that_the_other_does():
    patterns = ["".join(each) for each in itertools.product(["", "a", "b", "*", "?", "[ab]"], repeat=3)][1:]
    names = ["".join(each) for size in range(1, 5) for each in itertools.product("abc", repeat=size)]
    selected = {pattern: set(filter(Glob(pattern).selects, names)) for pattern in patterns}
    covering = [(wide, narrow) for wide in selected for narrow in selected if covers(wide, narrow)]
    assert ("a*", "ab?") in covering and all(selected[narrow] <= selected[wide] for wide, narrow in covering)


@pytest.mark.parametrize(
    "words",
    [
        "new x --follow --allow binance:SOL*",
        "new x --node --allow binance:SOL*",
        "grant alice --follow",
        "grant carol --allow binance:SOL*",
    ],
)
def test_a_key_cannot_be_made_to_follow_and_look_restricted(node, words):
    result = node.keys(*words.split())
    assert result.exit_code == 1 and "reads every instrument" in result.output
    assert list(node.path.parent.iterdir()) == [node.path] and node.path.read_text() == WHOLE


def test_the_list_shows_the_true_reach_of_entries_written_earlier(node):
    grants = node.reload(ALICE + "follow = true\n" + BOB + CAROL + DAVE + "follow = true\n")
    assert grants[A] == Grant("alice", ("sim:*",), follow=True) and node.authenticator.alert is None
    assert [" ".join(line.split()) for line in node.keys("list").output.splitlines()] == [
        "alice follow (every instrument), * (its patterns do not limit a follower)",
        "bob admin, x:a*, y:*",
        "carol follow (every instrument)",
        "dave z:*",
    ]
    assert "can still read that, through follow" in node.keys("revoke", "alice", "--allow", "sim:*").output
