"""Prints the top of each book, and every trade, with no SDK. Usage: gateway.py ws://127.0.0.1:7500/stream PATTERN"""

import json
import sys

from websockets.sync.client import connect

with connect(sys.argv[1], max_size=None) as gateway:
    gateway.send(json.dumps({"subscribe": sys.argv[2], "depth": 1}))
    while message := json.loads(gateway.recv(timeout=1.5)):  # it raises if the gateway goes silent
        for event in message["events"]:
            if event["type"] == "book" and event["state"] == "live":
                print(event["instrument"], "bids", event["bids"], "asks", event["asks"], flush=True)
            else:
                print(event, flush=True)  # a trade, a stale book, missing trades, a halt
        gateway.send(json.dumps({"ack": message["seq"]}))  # last, when it is ready for more
