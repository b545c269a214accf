"""Who may connect to a node: CURVE keys, checked against a grants file that is watched for changes."""

import logging
from pathlib import Path
from typing import Any, Final

import zmq
from zmq.auth.thread import ThreadAuthenticator

from bookcast_core.auth import grants
from bookcast_core.auth.credentials import BadFile, Credentials
from bookcast_core.auth.reloading import regrant
from bookcast_core.freshness import MS, SECOND

_CHECK_NS: Final = SECOND // 2
_SETTLE_NS: Final = 200 * MS
_PROBLEMS_SHOWN: Final = 4

log = logging.getLogger("bookcast.gate")


class Authenticator:
    def __init__(self, credentials: Credentials, path: Path) -> None:
        if credentials.network_secret_key is None:
            raise BadFile("that is a client's key: a node needs one made with `bookcast keys new NAME --node`")
        self.secret_key = credentials.network_secret_key.encode()
        self.version = 0
        self.refused = 0
        self.follower_cuts = 0  # times that a reload took away a right to follow
        self._path = path
        self._stamp = self._read_stamp()
        self._text = grants.grants_text(path)
        self.grants = grants.load_grants(path)
        self.alert = self._emptiness()
        if not self.grants:
            log.warning("%s has no key in it, so nobody is admitted", path)
        self.digest = grants.digest(self.grants)
        self._check_ns = 0
        self._changing = self._stamp
        self._authenticator: ThreadAuthenticator | None = None

    def open(self, context: zmq.Context[Any], requests_domain: str, stream_domain: str) -> None:
        """Call it before any bind, because ZeroMQ admits every key while it has no authenticator to ask."""
        self._stream_domain = stream_domain
        self._authenticator = ThreadAuthenticator(context, log=logging.Logger("zap", logging.ERROR))
        self._authenticator.start()
        for domain in (requests_domain, stream_domain):
            self._authenticator.configure_curve_callback(domain, self)

    def close(self) -> None:
        if self._authenticator:
            self._authenticator.stop()

    def callback(self, domain: str, key: bytes) -> bool:
        """Called by the authenticator, on its own thread."""
        grant = self.grants.get(key.decode())
        admitted = grant is not None and (grant.follow or domain != self._stream_domain)
        if not admitted:
            self.refused += 1
            if self.refused.bit_count() == 1:  # Refusals are logged ever more rarely.
                who = f"{grant.name}, which may not follow" if grant else "a key that is not in the grants"
                log.warning("refused %s (%d so far)", who, self.refused)
        return admitted

    def reload_soon(self) -> None:
        self._check_ns, self._stamp = 0, None

    def refresh(self, now_ns: int) -> bool:
        """Reload the file if it has changed. True if some key has lost the right to follow."""
        if now_ns < self._check_ns:
            return False
        self._check_ns = now_ns + _CHECK_NS
        stamp = self._read_stamp()
        if stamp == self._stamp:
            return False
        if stamp != self._changing:  # a file that is being saved is empty or cut short, and would revoke keys
            self._changing, self._check_ns = stamp, now_ns + _SETTLE_NS
            return False
        self._stamp = stamp
        try:
            text = grants.grants_text(self._path)
            new, problems = regrant(self._path, self.grants, self._text, text)
        except BadFile as error:
            self.alert = f"the grants were not reloaded, and the old ones stand: {error}"
            log.error("%s", self.alert)
            return False
        if self._read_stamp() != stamp:  # another save began meanwhile
            return False
        old, self.grants, self.digest, self._text = self.grants, new, grants.digest(new), text
        self.alert = self._emptiness()
        self.version += 1
        if problems:
            self.alert = f"the grants were reloaded only in part: {'; '.join(problems[:_PROBLEMS_SHOWN])}"
            log.error("%s", self.alert)
        log.info("reloaded the grants: %d keys", len(new))
        cut = any(grant.follow and not (key in new and new[key].follow) for key, grant in old.items())
        self.follower_cuts += cut
        return cut

    def _emptiness(self) -> str | None:
        """A node that starts with an empty file has no old grants to keep, but it is as much a mistake."""
        on_purpose = grants.NO_KEYS.strip() in self._text
        return None if self.grants or on_purpose else f"{self._path} has no key in it, so nobody is admitted"

    def _read_stamp(self) -> tuple[int, ...] | None:
        try:
            status = self._path.stat()
        except OSError:
            return ()
        return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
