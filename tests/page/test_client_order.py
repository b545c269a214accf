"""The page's client keeps an instrument's trades in order, whatever happens to its subscription."""

import json

from bookcast_relay.gateway.site import STATIC
from transcripts.play import node

SCRIPT = """
const load = (name) => import(`CLIENT/${name}.js`);
const [{ Mailbox }, { Receiver }, { Kind }] = await Promise.all(["mailbox", "receiver", "wire"].map(load));
const mailbox = new Mailbox(1e9);
const patterns = { askedFor: () => ({ books: true, trades: true, bars: [] }) };
const trade = (seq) => [Kind.TRADE, 0, seq, 1, 0, 1, 1, String(seq), [1, 0], [1, 0], "buy"];
const records = [
  [Kind.FEED, 0, { name: "x", source: "live", epoch: "e" }],
  [Kind.OPEN, 0, "x:A", { every_update: true }],
  [Kind.TAPE, 0, 0, null, null, null],
  trade(1),
  [Kind.OPEN, 0, "x:A", {}],
  trade(2),
];
new Receiver(mailbox, () => 0, patterns, () => {}).receive(records, 0, [], []);
console.log(JSON.stringify(mailbox.clear().flatMap(({ event }) => event?.id ?? [])));
"""


def test_trades_stay_in_order_when_every_update_ends_in_the_middle_of_a_message():
    source = SCRIPT.replace("CLIENT", (STATIC / "client").as_uri())
    assert json.loads(node("--input-type=module", stdin=source)) == ["1", "2"]
