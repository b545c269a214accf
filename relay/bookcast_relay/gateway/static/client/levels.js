// Both sides of a book, by key, and their digest.

/** @typedef {readonly [key: bigint, size: bigint]} Entry */
/** @typedef {readonly (readonly Entry[])[]} Chunks one side, best first, in runs that are never empty or edited */

const CHUNK = 64;
const DIGEST_OFFSET = 506_952_113n;
const DIGEST_MODULUS = 4_294_967_291n;

/** An update replaces one short run, so an unchanging picture of a deep book costs only a list of its runs. */
export class Levels {
  /** @type {(readonly Entry[])[][]} */
  #sides = [[], []];

  /** A size of 0 deletes the level. @param {bigint} key @param {bigint} size */
  set(key, size) {
    const chunks = this.#sides[Number(key & 1n)];
    const at = Math.max(0, bisect(chunks, (chunk) => chunk[0][0] >= key) - 1);
    const chunk = [...(chunks[at] ?? [])];
    const index = bisect(chunk, (entry) => entry[0] > key);
    if (chunk[index]?.[0] === key) chunk.splice(index, 1);
    if (size) chunk.splice(index, 0, [key, size]);
    const parts = chunk.length > CHUNK ? [chunk.slice(0, CHUNK / 2), chunk.slice(CHUNK / 2)] : [chunk];
    chunks.splice(at, 1, ...parts.filter((part) => part.length));
  }

  /** Bids and asks as they are now. @returns {Chunks[]} */
  picture() {
    return this.#sides.map((chunks) => [...chunks]);
  }

  /** @param {Levels} other */
  equals(other) {
    const [ours, theirs] = [this.#sides.flat(2), other.#sides.flat(2)].map((entries) => entries.join());
    return ours === theirs;
  }

  digest() {
    let total = 0n;
    for (const [key, size] of this.#sides.flat(2)) total += ((key + DIGEST_OFFSET) * size) ** 2n;
    return total % DIGEST_MODULUS;
  }
}

/** How many items at the start satisfy `isBefore`. @template T @param {readonly T[]} items @param {(item: T) => boolean} isBefore */
function bisect(items, isBefore) {
  let [low, high] = [0, items.length];
  while (low < high) {
    const middle = (low + high) >> 1;
    if (isBefore(items[middle])) low = middle + 1;
    else high = middle;
  }
  return low;
}
