// The address bar's fragment, which says what is shown.

/** People type names as they are spelt, so `+` is itself, and so is an `&` that starts no other setting. */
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

/** Write down what the page chose by itself, so that a bookmark opens the same. Back does not stop at it.
 * @param {string} key @param {string} value */
export function settle(key, value) {
  history.replaceState(null, "", fragmentWith(key, value));
}
