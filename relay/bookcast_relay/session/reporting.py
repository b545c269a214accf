"""What a relay tells an operator about its sessions."""

from heapq import nlargest
from typing import Any, Final

from bookcast_core.freshness import MS, SECOND
from bookcast_relay.fanout.proof import proved
from bookcast_relay.session.registry import Sessions
from bookcast_relay.session.state import Session

_CLOSES: Final = 20


def report_sessions(sessions: Sessions, count: int, now_ns: int) -> dict[str, Any]:
    """Only the worst are described, so that asking costs little however many there are."""

    def lag_ns(session: Session) -> int:
        lag = session.window.lag_ns(now_ns)
        if session.unread_since_ns is not None:
            lag = max(lag, now_ns - session.unread_since_ns)
        if session.backlogs:
            pairs = zip(proved(sessions.delivery.proof), proved(session.backlogs[0].proof))
            lag = max([lag, *(now - then for now, then in pairs if now is not None and then is not None)])
        return lag

    worst = nlargest(max(count, 1), sessions.by_peer.values(), key=lag_ns)
    described = [
        {
            "name": session.name,
            "key": session.grant.name,
            "sdk": session.sdk,
            "instruments": len(session.attachments),
            "lag_ms": round(lag_ns(session) / MS, 1),
            "queued_bytes": session.window.bytes + sum(map(len, session.outbox)),
            "window_fill": round(min(session.window.bytes / session.window.limit, 1), 3),
            "paused": session.paused,
            "conflated_updates": session.conflated_updates,
            "resyncs": session.resyncs,
        }
        for session in worst
    ]
    closes = [
        {"name": name, "reason": reason.value, "detail": detail, "ago_s": round((now_ns - closed_ns) / SECOND, 1)}
        for name, reason, detail, closed_ns in list(sessions.recent_closes)[::-1][:_CLOSES]
    ]
    return {
        "session_count": len(sessions.by_peer),
        "session_lag_ms": described[0]["lag_ms"] if described else 0.0,
        "sessions": described[:count],
        "recent_closes": closes,
    }
