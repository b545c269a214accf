// The address bar's fragment, which says what is shown.

/** People type names without escaping them, so `+` is literal, and so is an `&` that starts no other setting. */
export function place() {
  return new URLSearchParams(location.hash.slice(1).replace(/\+|&(?!\w+=)/g, encodeURIComponent));
}

/** @param {string} key @param {string} value */
function fragmentWith(key, value) {
  const next = place();
  next.set(key, value);
  return `#${next
    .toString()
    .replaceAll("+", "%20")
    .replace(/%3A|%2B/g, decodeURIComponent)}`;
}

/** @param {string} key @param {string} value */
export function go(key, value) {
  location.hash = fragmentWith(key, value);
}

/** Records a default that the page chose, so that a bookmark opens the same view. It adds no history entry.
 * @param {string} key @param {string} value */
export function settle(key, value) {
  history.replaceState(null, "", fragmentWith(key, value));
}
