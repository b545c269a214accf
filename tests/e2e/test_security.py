"""Keys, rights and revocation, on real sockets."""

import re
import signal
import stat

import pytest

from bookcast import Book, Client, CloseReason, Notice, Refused, Trade
from bookcast_core.auth.authenticator import Authenticator
from bookcast_core.auth.credentials import BadFile, Credentials
from bookcast_core.auth.grants import Grant, load_grants
from bookcast_core.freshness import SECOND
from bookcast_core.protocol import kinds, wire
from bookcast_core.transport.address import Address
from bookcast_core.transport.sockets import SocketNetwork
from bookcast_ops.runtime.processes import NodeProcess
from support.applications import subscribed
from support.keys import Keys
from support.realtime import bookcast, first, is_consecutive, is_live, one_line, wait_for


@pytest.fixture
def keys(tmp_path):
    return Keys(tmp_path / "keys")


@pytest.fixture
def secured(keys):
    """A handler and a relay. Keys made later are admitted once the nodes have reloaded the grants."""
    handler_options, relay_options = keys.node("handler"), keys.node("relay")
    keys.new("alice", "--allow", "sim:btc*")
    keys.new("operator", "--admin")
    with (
        NodeProcess("handler", "sim", "BTCUSD", "ETHUSD", "--rate", 300, *handler_options) as handler,
        NodeProcess("relay", "--upstream", handler.address, *relay_options) as relay,
    ):
        assert relay.address  # waits until it has read the grants
        yield handler, relay


def exchange(address, key, request, topic=None):
    """The first message that comes back, or why the connection failed."""
    network = SocketNetwork(Credentials.load(key))
    link = network.dial(address) if topic is None else network.follow(address, topic)
    link.send(wire.pack(request)) if request else None
    while not (messages := link.receive(1)) and not link.failure:
        network.wait(network.now_ns() + SECOND)
    link.close()
    return wire.unpack(messages[0]) if messages else link.failure


def test_a_key_sees_only_its_instruments(keys, secured):
    with Client(secured[1].address, key=keys.folder / "alice.key") as client:
        assert [each.name for each in client.instruments()] == ["sim:BTCUSD"]
        with pytest.raises(KeyError, match="unknown instrument"):
            client.trades("sim:ETHUSD")
        client.subscribe("sim:ETHUSD")
        notice = first(client, lambda event: event.kind != "connected" and event.kind != "no_feed")
        assert notice == Notice("not_entitled", "this key may see nothing that matches 'sim:ETHUSD', only sim:btc*")
        client.subscribe("*")
        seen = set()
        first(client, lambda event: seen.add(event.instrument) or isinstance(event, Trade))
        assert seen - {None} == {"sim:BTCUSD"}
    secrets = [
        secret for path in keys.folder.glob("*.key") for secret in re.findall(r'secret_key = "(.*)"', path.read_text())
    ]
    assert secrets and not any(secret in line for node in secured for line in node.log for secret in secrets)
    assert {stat.S_IMODE(path.stat().st_mode) for path in keys.folder.glob("*.key")} == {0o600}


def test_no_key_a_wrong_key_and_an_unknown_key_get_nothing_and_are_told_why(keys, secured, tmp_path):
    stranger = Keys(tmp_path / "other").new("stranger", "--allow", "*")
    keys("revoke", "alice")
    wait_for(lambda: any("reloaded the grants" in line for line in secured[1].log))
    for key, cause in {
        None: "it needs a key",
        stranger: "the key is for another network",
        keys.folder / "alice.key": "not in the grants, or has been revoked",
        keys.folder / "operator.key": "entitled to no instrument",
    }.items():
        with Client(secured[1].address, key=key) as client, pytest.raises(Refused, match=cause) as refusal:
            client.subscribe("*")
            first(client, lambda event: not isinstance(event, Notice))
        assert refusal.value.reason is CloseReason.UNAUTHORIZED


def test_a_key_is_no_use_on_a_node_without_keys(keys, relay):
    with (
        Client(relay.address, key=keys.new("alice", "--allow", "*")) as client,
        pytest.raises(Refused, match="takes no keys"),
    ):
        client.instruments()


def test_following_and_administering_are_separate_rights(keys, secured):
    address, alice = Address.parse(secured[0].address), keys.folder / "alice.key"
    status = exchange(address, alice, [kinds.POLL, 1, 0, {}])[0][3]
    epoch, stream = status["feeds"][0]["epoch"], address._replace(port=status["stream_port"])
    for key, request, right in [
        (alice, [kinds.FETCH, epoch, 1, None, [[1, None]], 9999], "follow"),
        (keys.folder / "operator.key", [kinds.REPLAY, epoch, 1, 0, 9999], "follow"),
        (alice, [kinds.INSPECT, 1, 0], "admin"),
        (keys.folder / "relay.key", [kinds.DRAIN, 1, True], "admin"),
        (keys.folder / "relay.key", [kinds.SYMBOLS, 1, [], []], "admin"),
    ]:
        [[kind, reason, detail, _]] = exchange(address, key, request)
        assert (kind, reason) == (kinds.CLOSE, "unauthorized") and f"lacks the {right} right" in detail
    assert isinstance(exchange(stream, alice, None, b""), str)
    assert exchange(stream, keys.folder / "relay.key", None, b"")[0] == epoch


def test_revoking_cuts_a_live_session_and_a_follower_and_spares_the_rest(keys, secured):
    handler, relay = secured
    network = SocketNetwork(Credentials.load(keys.new("recorder", "--follow")))
    bob = keys.new("bob", "--allow", "*")
    wait_for(lambda: all(any("6 keys" in line for line in node.log) for node in secured))
    address = Address.parse(handler.address)
    stream = network.follow(
        address._replace(port=exchange(address, bob, [kinds.POLL, 1, 0, {}])[0][3]["stream_port"]), b""
    )
    wait_for(lambda: stream.receive(10))
    with Client(relay.address, key=keys.folder / "alice.key") as revoked, Client(relay.address, key=bob) as spared:
        revoked.subscribe("*")
        spared.subscribe("sim:BTCUSD")
        trades = []
        first(revoked, is_live)
        keys("revoke", "alice")
        keys("revoke", "recorder")
        with pytest.raises(Refused, match="revoked"):
            first(revoked, lambda event: False)
        wait_for(lambda: not stream.receive(1000) and stream.failure)
        stream.close()
        for event in spared:
            trades += [event] if isinstance(event, Trade) else []
            if len(trades) > 60:
                break
        assert is_consecutive(trades)


def test_a_bad_grants_file_changes_nothing_and_raises_an_alert(keys, secured):
    (keys.folder / "grants.toml").write_text("[alice\n")
    secured[1].process.send_signal(signal.SIGHUP)
    key = "--key", keys.folder / "operator.key"
    wait_for(lambda: "the old ones stand" in bookcast("check", secured[1].address, *key, "--timeout", 30).stdout)
    with Client(secured[1].address, key=keys.folder / "alice.key") as client:
        assert client.instruments()


def test_narrowing_a_grant_takes_the_book_away(world, venue):
    listener = world.hosts["r"].listener
    listener.grants = {"c": Grant("c", ("x:*",))}
    application = subscribed(world)
    listener.grants, listener.grants_version = {"c": Grant("c", ("x:a",))}, 1
    world.run(0.01)
    venue.update("B", [("99", "1")])
    venue.trade("B")
    world.run(2)
    assert application.states() == {"x:A": "live", "x:B": "stale", "x:C": "stale"} and not application.of(Trade)
    assert {book.seq for book in application.of(Book, "x:B")} == {1}


def test_a_node_will_not_listen_beyond_loopback_unsecured(keys):
    assert "--insecure" in one_line(bookcast("handler", "sim", "--listen", "0.0.0.0:0"))
    options = (
        "relay",
        "--upstream",
        "127.0.0.1:1",
        "--listen",
        "127.0.0.1:0",
        "--key",
        keys.new("alice", "--allow", "*"),
    )
    assert "both a key and grants" in one_line(bookcast(*options))
    assert "a client's key" in one_line(bookcast(*options, "--grants", keys.folder / "grants.toml"))


def test_editing_grants_keeps_comments_and_never_overwrites_a_key(keys):
    grants = keys.folder / "grants.toml"
    grants.write_bytes("\ufeff# our desk\r\n".encode())
    secret = keys.new("alice", "--allow", "a:*").read_text()
    keys("grant", "ALICE", "--allow", "b:*", "--admin")
    keys("revoke", "alice", "--allow", "A:*")
    assert keys("list").split() == ["alice", "admin,", "b:*"] and "# our desk" in grants.read_text()
    keys("revoke", "alice")
    assert "File exists" in one_line(bookcast("keys", "new", "alice", "--admin", "--dir", keys.folder))
    assert (keys.folder / "alice.key").read_text() == secret and load_grants(grants) == {}


KEY = "k" * 40


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (f'[a]\nkey = "{KEY}"\ninstrument = ["*"]', "did you mean instruments"),
        (f'[a]\nkey = "{KEY}"\nadmin = "no"', "must be true or false"),
        (f'[a]\nkey = "{KEY}"\n[b]\nkey = "{KEY}"', "the same key"),
        ('[a]\nkey = "short"', "40 characters"),
        ("admin = true", "must be a"),
    ],
)
def test_a_bad_grants_file_names_the_cause(tmp_path, text, cause):
    (tmp_path / "grants").write_text(text)
    with pytest.raises(BadFile, match=cause):
        load_grants(tmp_path / "grants")


def test_a_grants_file_that_is_caught_half_saved_revokes_nobody(keys):
    path = keys.folder / "grants.toml"
    authenticator, whole = Authenticator(Credentials.load(keys.new("relay", "--node")), path), path.read_text()
    before = authenticator.grants
    path.write_text("")
    assert not authenticator.refresh(SECOND) and authenticator.grants == before
    path.write_text(whole)
    assert not any(authenticator.refresh(second * SECOND) for second in (2, 3)) and authenticator.grants == before
    keys("revoke", "relay")
    assert [authenticator.refresh(now_ns) for now_ns in (4 * SECOND, 4 * SECOND + SECOND // 4)] == [False, True]
