// HTTP requests to the gateway, outside the session. Their error messages are written to be shown to the user.

const TIMEOUT_MS = 4000;
// A header can hold only printable ASCII, and a real token has no other characters.
const NOT_ASCII = /[^ -~]/g;

export class HttpError extends Error {
  /** @param {string} message @param {number} status 0 if there was no answer */
  constructor(message, status) {
    super(message);
    this.status = status;
  }
}

/** @param {string} path @param {string | null} token @returns {Promise<any>} */
export async function getJson(path, token) {
  const gateway = `gateway ${location.host}`;
  const headers = token ? { Authorization: `Bearer ${token.replace(NOT_ASCII, "?")}` } : undefined;
  const response = await fetch(path, { headers, signal: AbortSignal.timeout(TIMEOUT_MS) }).catch((error) => {
    throw new HttpError(`${gateway} ${error.name === "TimeoutError" ? "does not answer" : "is unreachable"}`, 0);
  });
  const body = await response.json().catch(() => null);
  if (response.ok && body) return body;
  // A proxy answers for a gateway that is down, and not in JSON.
  throw new HttpError(body?.error ?? `${gateway} gave no usable answer (HTTP ${response.status})`, response.status);
}
