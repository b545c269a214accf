// How patterns name instruments.

const NAME_CHARACTERS_MAX = 200;

/** The form in which names and patterns are compared. The round trip through upper case turns ß into ss. @param {string} name */
export function fold(name) {
  return name.trim().toLowerCase().toUpperCase().toLowerCase().replaceAll("ς", "σ");
}

/** @param {unknown} pattern */
export function checkPattern(pattern) {
  if (typeof pattern === "string" && fold(pattern) && [...fold(pattern)].length <= NAME_CHARACTERS_MAX) return pattern;
  const given = typeof pattern === "string" ? JSON.stringify(pattern.slice(0, 60)) : String(pattern);
  throw new RangeError(
    `a pattern is text of 1 to ${NAME_CHARACTERS_MAX} characters, such as "binance:BTC*", not ${given}`,
  );
}

/** @param {string} pattern */
export function isGlob(pattern) {
  return /[*?[]/.test(pattern);
}

/** A test of folded names. @param {string} pattern folded @returns {(key: string) => boolean} */
export function matcher(pattern) {
  const tokens = pattern.match(/\[(?:![^]|[^!])[^\]]*\]|[^]/gu) ?? [];
  return (key) => {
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
  return negated !== [...ranges].some(([, low, high = low]) => low <= character && character <= high);
}
