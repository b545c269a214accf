// The real clock and sockets.

import { MS } from "./wire.js";

/** @import { Link, Network } from "./connection.js" */

const DEFAULT_ADDRESS = "127.0.0.1:7500";
const LOOPBACK = /^(localhost|127(\.\d+){3}|\[::1\])$/;
// A smaller gain may be only the rounding of the two clocks, and not sleep.
const SLEEP_MS_MIN = 100;

/**
 * `performance.now()` stops while the machine sleeps on most systems, and an hour-old book would wake up current.
 * So whatever the wall clock gains on it is added. Setting the wall clock forward only makes books stale for a moment.
 * @param {() => number} steadyMs @param {() => number} wallMs
 */
export function sleeplessClock(steadyMs, wallMs) {
  let [offsetMs, sleptMs] = [wallMs() - steadyMs(), 0];
  return () => {
    const nowMs = steadyMs();
    const gainedMs = wallMs() - nowMs - offsetMs;
    offsetMs += gainedMs;
    if (gainedMs > SLEEP_MS_MIN) sleptMs += gainedMs;
    return Math.floor((nowMs + sleptMs) * MS);
  };
}

/** A bare `host:port` gets TLS unless it is on this machine, so a token never crosses a network in clear by default.
 * @param {string} address */
export function streamUrl(address) {
  const given = String(address).trim();
  const bare = !given.includes("://");
  const spelled = bare ? `ws://${given}` : given.replace(/^http/i, "ws");
  let url = URL.canParse(spelled) ? new URL(spelled) : null;
  if (!url || !/^wss?:$/.test(url.protocol) || url.username || url.password || url.search || url.hash) {
    throw new RangeError(`an address is host:port, such as ${DEFAULT_ADDRESS}, or a URL with no query or password`);
  }
  if (bare && !LOOPBACK.test(url.hostname)) url = new URL(`wss://${given}`);
  url.pathname = url.pathname.replace(/(\/stream)?\/?$/, "/stream");
  return url;
}

/** @implements {Network} */
export class SocketNetwork {
  nowNs = sleeplessClock(
    () => performance.now(),
    () => Date.now(),
  );
  random = Math.random;
  /** Each URL is keyed by the name that notices and errors give its gateway. @type {Map<string, URL>} */
  urls;
  #onActivity;

  /** @param {string[]} addresses @param {() => void} onActivity */
  constructor(addresses, onActivity) {
    const here = globalThis.location?.protocol.startsWith("http") ? location.origin : DEFAULT_ADDRESS;
    const urls = (addresses.length ? addresses : [here]).map(streamUrl);
    this.urls = new Map(urls.map((url) => [url.host + url.pathname.replace(/\/stream$/, ""), url]));
    this.#onActivity = onActivity;
  }

  timersAreSlow() {
    return globalThis.document?.hidden ?? false;
  }

  /** @param {string} address */
  dial(address) {
    const socket = new WebSocket(/** @type {URL} */ (this.urls.get(address)));
    /** The gateway's window bounds this, since only an acknowledgement opens that. @type {unknown[]} */
    const inbox = [];
    /** @type {Link} */
    const link = {
      opening: true,
      failure: null,
      send: (message) => socket.readyState === socket.OPEN && socket.send(message),
      receive: () => inbox.splice(0),
      close: () => socket.close(),
    };
    socket.binaryType = "arraybuffer";
    socket.onopen = () => (link.opening = false);
    socket.onmessage = ({ data }) => inbox.push(data instanceof ArrayBuffer ? new Uint8Array(data) : data);
    socket.onerror = socket.onclose = () => (link.failure = link.opening ? "is unreachable" : "dropped the connection");
    for (const type of ["open", "message", "error", "close"]) socket.addEventListener(type, this.#onActivity);
    return link;
  }
}
