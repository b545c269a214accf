"""The first element of every record. docs/protocol.md gives the layouts.

Plain integers, not an enumeration: they are compared once per record on the hot path.
"""

from typing import Final

# State records, 0 to 15, take numbers in an instrument's state sequence.
RUN: Final = 0
DELTA: Final = 1
SNAPSHOT: Final = 2
VIEW: Final = 3

# Event records, 16 to 31, take numbers in its event sequence.
FIRST_EVENT: Final = 16
TRADE: Final = 16
GAP: Final = 17
PHASE: Final = 18
BREAK: Final = 19
BAR: Final = 20

# The rest take no number.
FIRST_UNSEQUENCED: Final = 32
DEFINE: Final = 32
DIGEST: Final = 33
CLOSE: Final = 34
STAMP: Final = 35
CLOSED: Final = 36

# Trunk
POLL: Final = 48
STATUS: Final = 49
BATCH: Final = 50
BEAT: Final = 51
REPLAY: Final = 52
REPLAYED: Final = 53
FETCH: Final = 54
FETCHED: Final = 55
HISTORY: Final = 56
STATES: Final = 57
DRAIN: Final = 58
DRAINING: Final = 59
SYMBOLS: Final = 60
FOLLOWING: Final = 61
INSPECT: Final = 62
REPORT: Final = 63

# Session, client to relay
HELLO: Final = 64
ACK: Final = 65
SUBSCRIBE: Final = 66
UNSUBSCRIBE: Final = 67
CURSOR: Final = 68
RESYNC: Final = 69
LIST: Final = 70
TRADES: Final = 71
BARS: Final = 72

# Session, relay to client
DATA: Final = 80
FEED: Final = 81
FROM: Final = 82
OPEN: Final = 83
SYNC: Final = 84
SUBSCRIBED: Final = 85
ANSWER: Final = 86
EXPIRED: Final = 87
TAPE: Final = 88
RECENT: Final = 89
