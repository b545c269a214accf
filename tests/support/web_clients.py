"""Clients of a real gateway, on another WebSocket library than its own."""

import http.client
import json
from contextlib import closing

import pytest
from websockets.exceptions import ConnectionClosed
from websockets.sync.client import connect

from bookcast_core.protocol import kinds
from bookcast_core.protocol.wire import pack, unpack


def stream(gateway, **options):
    return connect(f"ws://{gateway.address}/stream", **{"proxy": None, "max_size": None, "open_timeout": 60} | options)


def hello(**fields):
    return pack([kinds.HELLO, 1, 0, fields])


def records(client):
    while True:
        header, *rest = unpack(client.recv(60))
        client.send(pack([kinds.ACK, header[1], 0, 0]))
        yield from rest


def events(client):
    while True:
        message = json.loads(client.recv(60))
        yield from message["events"]
        client.send(json.dumps({"ack": message["seq"]}))


def goodbye(client):
    """The reason and its detail, from the last message, which the close frame must repeat."""
    with pytest.raises(ConnectionClosed) as closed:
        while True:
            last = client.recv(60)
    if isinstance(last, bytes):
        [[kind, reason, detail, _]] = unpack(last)
    else:
        kind, reason, detail, _ = json.loads(last)["events"][-1].values()
    assert kind in (kinds.CLOSE, "closed") and closed.value.rcvd.reason == f"{reason}: {detail}"[:123]
    return reason, detail


def get(gateway, path, **headers):
    with closing(http.client.HTTPConnection(gateway.address, timeout=60)) as connection:
        connection.request("GET", path, headers={name.replace("_", "-"): value for name, value in headers.items()})
        response = connection.getresponse()
        return response.status, response.headers, response.read()
