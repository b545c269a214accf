// Which instruments a query finds, and in what order.

import { canonical } from "../client/names.js";

/** @import { Instrument } from "../client/index.js" */
/** @typedef {ReturnType<typeof entryOf>} Entry */

/** So that `btc/usd` finds BTC-USD. @param {string} text folded */
function letters(text) {
  return text.replace(/[^\p{L}\p{N}]/gu, "");
}

/** @param {string} text folded */
function split(text) {
  const cut = text.indexOf(":") + 1;
  return { venue: text.slice(0, Math.max(cut - 1, 0)), symbol: text.slice(cut) };
}

/** @param {Instrument} instrument */
export function entryOf(instrument) {
  const { venue, symbol } = split(canonical(instrument.name));
  return { instrument, venue, symbol, letters: letters(symbol) };
}

/** Every word must be found. The best matches come first. @param {Entry[]} entries @param {string} query */
export function match(entries, query) {
  const words = canonical(query).split(/\s+/).filter(Boolean);
  const venues = [...new Set(entries.map(({ venue }) => venue))];
  const tests = words.map((word) => testOf(word, entries, venues));
  const found = entries.filter((entry) => tests.every((test) => test(entry)));
  const ofSymbol = words.filter((word) => !venues.includes(word)).map((word) => split(word).symbol);
  const typed = ofSymbol.length ? ofSymbol.join(" ") : canonical(query);
  const [whole, bare] = [canonical(query), letters(typed)];
  const ranks = /** @type {((entry: Entry) => boolean)[]} */ ([
    ({ venue, symbol }) => symbol === whole || `${venue}:${symbol}` === whole,
    ({ symbol }) => symbol === typed,
    (entry) => entry.letters === bare,
    ({ symbol }) => symbol.startsWith(typed),
    (entry) => entry.letters.startsWith(bare),
    () => true,
  ]);
  const ranked = ranks.map(() => /** @type {Instrument[]} */ ([]));
  for (const entry of found) ranked[bare || typed ? ranks.findIndex((has) => has(entry)) : 0].push(entry.instrument);
  return ranked.flat();
}

/** Short words match many venue names by accident, so a word selects a venue only if it is unlikely to be a symbol.
 * @param {string} word @param {Entry[]} entries @param {string[]} venues @returns {(entry: Entry) => boolean} */
function testOf(word, entries, venues) {
  const [inSymbol, { venue, symbol }] = [symbolTest(word), split(word)];
  if (venue) {
    const afterVenue = symbolTest(symbol);
    return (entry) => (entry.venue.startsWith(venue) && afterVenue(entry)) || entry.symbol.includes(word);
  }
  const unfinished = !entries.some(inSymbol);
  const named = venues.filter((each) =>
    [each, ...each.split("-")].some((part) => (unfinished ? part.startsWith(word) : part === word)),
  );
  return (entry) => inSymbol(entry) || named.includes(entry.venue);
}

/** @param {string} word @returns {(entry: Entry) => boolean} */
function symbolTest(word) {
  const bare = letters(word);
  return bare ? (entry) => entry.letters.includes(bare) : (entry) => entry.symbol.includes(word);
}
