// How patterns name instruments.

const NAME_CHARACTERS_MAX = 200;
const GRAM_LENGTH = 6;
const WILDCARD = /[*?]|\[(?:![^]|[^!])[^\]]*\]/u;
const TOKENS = new RegExp(`${WILDCARD.source}|[^]`, "gu");

/** The form in which names and patterns are compared. The round trip through upper case turns ß into ss. @param {string} name */
export function canonical(name) {
  return name.trim().toLowerCase().toUpperCase().toLowerCase().replaceAll("ς", "σ");
}

/** @param {unknown} pattern */
export function checkPattern(pattern) {
  if (typeof pattern === "string" && canonical(pattern) && [...canonical(pattern)].length <= NAME_CHARACTERS_MAX)
    return pattern;
  const given = typeof pattern === "string" ? JSON.stringify(pattern.slice(0, 60)) : String(pattern);
  throw new RangeError(
    `a pattern is text of 1 to ${NAME_CHARACTERS_MAX} characters, such as "binance:BTC*", not ${given}`,
  );
}

/** @param {string} pattern */
export function isGlob(pattern) {
  return /[*?[]/.test(pattern);
}

/** Pieces of a folded pattern, each of which is among the grams of any name that it selects. @param {string} pattern */
export function gramsOfPattern(pattern) {
  if (!isGlob(pattern)) return [pattern];
  const literals = pattern
    .split(WILDCARD)
    .filter(Boolean)
    .sort((one, other) => other.length - one.length);
  const grams = literals.flatMap((literal) => pieces(literal, Math.min(literal.length, GRAM_LENGTH)));
  return grams.length ? grams : [""];
}

/** A folded name, and all its short pieces. @param {string} key */
export function gramsOfName(key) {
  return new Set([key, "", ...Array.from({ length: GRAM_LENGTH }, (_, shorter) => pieces(key, shorter + 1)).flat()]);
}

/** @param {string} text @param {number} length */
function pieces(text, length) {
  return Array.from({ length: text.length - length + 1 }, (_, at) => text.slice(at, at + length));
}

/** A test of folded names. A pattern selects its own text, and whatever it matches as a glob. @param {string} pattern folded @returns {(key: string) => boolean} */
export function matcher(pattern) {
  const tokens = pattern.match(TOKENS) ?? [];
  const literals = pattern.split(WILDCARD);
  return (key) => {
    if (!literals.every((literal) => key.includes(literal))) return false;
    const characters = [...key];
    let [token, at, star, starAt] = [0, 0, -1, 0];
    // Only the latest star is ever retried, so no pattern takes more than tokens × characters.
    while (at < characters.length) {
      if (tokens[token] === "*") [star, starAt] = [token++, at];
      else if (token < tokens.length && accepts(tokens[token], characters[at])) [token, at] = [token + 1, at + 1];
      else if (star >= 0) [token, at] = [star + 1, ++starAt];
      else return key === pattern;
    }
    return tokens.slice(token).every((each) => each === "*") || key === pattern;
  };
}

/** @param {string} token a character, `?` or `[set]` @param {string} character */
function accepts(token, character) {
  if (token.length < 3) return token === "?" || token === character;
  const negated = token[1] === "!";
  const ranges = token.slice(negated ? 2 : 1, -1).matchAll(/([^])(?:-([^]))?/gu);
  const code = (/** @type {string} */ each) => each.codePointAt(0) ?? 0;
  return (
    negated !== [...ranges].some(([, low, high = low]) => code(low) <= code(character) && code(character) <= code(high))
  );
}
