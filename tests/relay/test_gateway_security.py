"""Tokens and TLS."""

import json
import signal
import socket
import ssl
import stat

import pytest
import trustme
from click.testing import CliRunner
from websockets.sync.client import connect

from bookcast_core.auth.credentials import BadFile
from bookcast_core.auth.grants import hash_token, load_grants
from bookcast_core.protocol import kinds
from bookcast_core.protocol.wire import pack
from bookcast_core.transport.address import Address
from bookcast_ops.commands.keys import command as keys_command
from bookcast_ops.runtime.processes import NodeProcess
from support.keys import Keys
from support.realtime import bookcast, free_address, one_line, wait_for
from support.web_clients import events, get, goodbye, hello, records, stream


class Tokens(Keys):
    def token(self, name, *rights):
        self("new", name, "--token", *rights) if rights else self("token", name)
        return (self.folder / f"{name}.token").read_text()


@pytest.fixture(scope="module")
def keys(tmp_path_factory):
    return Tokens(tmp_path_factory.mktemp("gateway") / "keys")


@pytest.fixture(scope="module")
def gateway(keys):
    handler_options, gateway_options = keys.node("handler"), keys.node("gateway")
    keys("grant", "gateway", "--admin")
    with (
        NodeProcess("handler", "sim", "BTCUSD", "ETHUSD", "--rate", 100, *handler_options) as handler,
        NodeProcess("gateway", "--upstream", handler.address, *gateway_options) as node,
    ):
        yield node
    assert "bookcast_" not in "".join(node.log)  # how every token begins


def tree(gateway, token):
    status, _, body = get(gateway, "/tree", Authorization=f"Bearer {token.strip()}")
    return status, json.loads(body)


def admitted(gateway, token):
    wait_for(lambda: tree(gateway, token)[0] != 401)
    return token


def test_a_token_sees_only_its_instruments(keys, gateway):
    token = admitted(gateway, keys.token("alice", "--allow", "sim:btc*"))
    with stream(gateway) as text, stream(gateway) as binary:
        text.send(json.dumps({"token": f"\ufeff {token}\r\n", "subscribe": ["sim:*", "sim:ETHUSD"], "list": "*"}))
        seen = []
        for event in events(text):
            seen.append(event)
            if {"trade", "instruments"} <= {each["type"] for each in seen}:
                break
        assert "ETHUSD" not in json.dumps([each for each in seen if each["type"] not in ("subscribed", "notice")])
        assert any("outside what the token allows: sim:btc*" in each.get("text", "") for each in seen)
        binary.send(hello(token=token) + pack([kinds.SUBSCRIBE, 1, "*", {}, 0]))
        assert next(record for record in records(binary) if record[0] == kinds.SUBSCRIBED)[2] == 1


def test_nothing_but_a_token_opens_a_session(keys, gateway):
    token = admitted(gateway, keys.token("bob", "--allow", "*"))
    public_key = next(key for key, grant in load_grants(keys.folder / "grants.toml").items() if grant.name == "gateway")
    for wrong, words in (None, "needs a token"), (hash_token(token), "not in"), (public_key, "not in"):
        for first in hello(token=wrong), json.dumps({"token": wrong, "subscribe": "*"}):
            with stream(gateway) as client:
                client.send(first)
                reason, detail = goodbye(client)
            assert reason == "unauthorized" and words in detail


def test_changes_to_the_grants_reach_open_sessions(keys, gateway):
    tokens = [keys.token(name, "--allow", "sim:*") for name in ("carol", "dave", "erin")]
    admitted(gateway, tokens[-1])
    with stream(gateway) as carol, stream(gateway) as dave, stream(gateway) as erin:
        for client, token in zip((carol, dave, erin), tokens):
            client.send(json.dumps({"token": token, "subscribe": "*"}))
            client.recv(60)
        keys("revoke", "carol")
        keys("grant", "dave", "--allow", "other:*")
        admitted(gateway, keys.token("erin"))
        assert [goodbye(each)[0] for each in (carol, dave, erin)] == ["unauthorized", "grant_changed", "unauthorized"]


def test_the_tree_needs_the_admin_right(keys, gateway):
    reader, operator = keys.token("frank", "--allow", "*"), admitted(gateway, keys.token("operator", "--admin"))
    status, headers, body = get(gateway, "/tree")
    assert (status, headers["WWW-Authenticate"]) == (401, "Bearer") and "needs a token" in json.loads(body)["error"]
    assert tree(gateway, reader) == (403, {"error": "frank lacks the admin right: `bookcast keys grant frank --admin`"})
    wait_for(lambda: {each["role"] for each in tree(gateway, operator)[1]["nodes"]} == {"gateway", "handler"})
    with socket.create_connection(Address.parse(gateway.address), 60) as raw:  # it must not be quoted in the log
        raw.sendall(f"GET /tree HTTP/1.1\r\nAuthorization: Bearer {operator.strip()}\x00\r\n\r\n".encode())
        assert b" 400 " in raw.recv(100)


def test_the_grants_hold_only_a_tokens_hash(tmp_path):
    keys = Tokens(tmp_path / "keys")
    keys.new("alice", "--allow", "x:*")
    token, grants = keys.token("alice"), keys.folder / "grants.toml"
    assert stat.S_IMODE((keys.folder / "alice.token").stat().st_mode) == 0o600
    assert token.strip() not in grants.read_text() and keys("list").split() == ["alice", "x:*"]
    assert [grant.instruments for grant in load_grants(grants).values()] == [("x:*",)] * 2
    assert CliRunner().invoke(keys_command, ["new", "b", "--token", "--follow", "--dir", keys.folder]).exit_code == 2
    grants.write_text(grants.read_text().replace(hash_token(token), token.strip()))
    with pytest.raises(BadFile, match="never the token itself") as caught:
        load_grants(grants)
    assert token.strip() not in str(caught.value)


def test_tls_and_a_renewed_certificate(tmp_path):
    def issue():
        authority, context = trustme.CA(), ssl.create_default_context()
        authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem)
        authority.configure_trust(context)
        return context

    def is_trusted(context):
        address = gateway.address
        try:
            with connect(f"wss://{address}/stream", ssl=context, origin=f"https://{address}", proxy=None) as client:
                client.send("{}")
                first = json.loads(client.recv(60))
                assert not client.socket.session.has_ticket  # One in a thousand cost this client its first request.
                return first["seq"] == 1
        except ssl.SSLCertVerificationError:
            return False

    pem = tmp_path / "gateway.pem"
    old = issue()
    with NodeProcess("gateway", "--upstream", free_address(), "--tls-cert", pem) as gateway:
        assert is_trusted(old)
        pem.write_text("half written")
        gateway.process.send_signal(signal.SIGHUP)
        wait_for(lambda: "the old one stands" in "".join(gateway.log))
        assert is_trusted(old)
        new = issue()
        gateway.process.send_signal(signal.SIGHUP)
        wait_for(lambda: is_trusted(new))


def test_it_will_not_start_unsafely_or_by_halves(tmp_path, keys, gateway):
    pem = tmp_path / "gateway.pem"
    trustme.CA().issue_cert("localhost").private_key_and_cert_chain_pem.write_to_path(pem)
    tokens = "--key", keys.folder / "gateway.key", "--grants", keys.folder / "grants.toml"
    for options, words in [
        (("--listen", "0.0.0.0:0", *tokens), "without both tokens and TLS"),
        (("--listen", "0.0.0.0:0", "--tls-cert", pem), "without both tokens and TLS"),
        (("--listen", "127.0.0.1:0", "--control", "0.0.0.0:0"), "with no keys"),
        (("--listen", "127.0.0.1:0", "--tls-cert", pem, "--tls-key", tmp_path / "lost.pem"), "lost.pem"),
        (("--listen", "127.0.0.1:0", "--control", gateway.address), "control port"),
        (("--listen", gateway.address, "--control", "127.0.0.1:0"), "already in use"),
    ]:
        assert words in one_line(bookcast("gateway", "--upstream", gateway.address, *options))
