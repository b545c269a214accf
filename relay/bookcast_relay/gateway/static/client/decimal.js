/** An exact number: `mantissa` × 10^`exponent`. Only `toNumber` rounds. */
export class Decimal {
  /** @param {bigint} mantissa @param {number} exponent */
  constructor(mantissa, exponent = 0) {
    /** @readonly */
    this.mantissa = mantissa;
    /** @readonly */
    this.exponent = exponent;
  }

  /** @param {string} text such as "-12.50" */
  static parse(text) {
    const match = typeof text === "string" && /^([-+]?)(?=\.?\d)(\d*)(?:\.(\d*))?$/.exec(text.trim());
    if (!match) throw new RangeError(`${JSON.stringify(text)} is not the text of a decimal number`);
    const [, sign, whole, fraction = ""] = match;
    return new Decimal(BigInt(`${sign}0${whole}${fraction}`), 0 - fraction.length);
  }

  /** @param {Decimal} other */
  add(other) {
    const exponent = Math.min(this.exponent, other.exponent);
    return new Decimal(this.#at(exponent) + other.#at(exponent), exponent);
  }

  /** @param {Decimal} other */
  subtract(other) {
    return this.add(new Decimal(-other.mantissa, other.exponent));
  }

  /** @param {Decimal} other */
  multiply(other) {
    return new Decimal(this.mantissa * other.mantissa, this.exponent + other.exponent);
  }

  /** Returns -1, 0 or 1 as this is less than, equal to or greater than `other`. @param {Decimal} other */
  compare(other) {
    return Math.sign(Number(this.subtract(other).mantissa));
  }

  /** Every digit, with no exponent. @param {number} places the least to show after the point */
  toString(places = 0) {
    const exponent = Math.min(this.exponent, 0);
    const scaled = this.#at(exponent);
    const digits = String(scaled < 0n ? -scaled : scaled).padStart(1 - exponent, "0");
    const point = digits.length + exponent;
    const fraction = digits.slice(point).replace(/0+$/, "").padEnd(places, "0");
    return `${scaled < 0n ? "-" : ""}${digits.slice(0, point)}${fraction && "."}${fraction}`;
  }

  toJSON() {
    return this.toString();
  }

  /** The nearest float, for drawing. */
  toNumber() {
    return Number(`${this.mantissa}e${this.exponent}`);
  }

  /** It throws, because `a < b` would otherwise compare the numbers as text. @returns {never} */
  valueOf() {
    throw new TypeError("a Decimal is exact: use compare, add, subtract, multiply or toNumber");
  }

  /** @param {number} exponent no larger than its own */
  #at(exponent) {
    return this.mantissa * 10n ** BigInt(this.exponent - exponent);
  }
}
