// The gateway's instruments, fetched again whenever it says that they have changed.

import { canonical } from "../client/names.js";

/** @import { Client, Instrument } from "../client/index.js" */

const PAUSE_MS = 2000;

export class Directory {
  /** By folded name. @type {Map<string, Instrument>} */
  instruments = new Map();
  /** Null until the first list has come. @type {string | null} */
  version = null;
  #dueMs = 0;
  #client;

  /** @param {Client} client */
  constructor(client) {
    this.#client = client;
  }

  /** @param {string} name */
  find(name) {
    return this.instruments.get(canonical(name));
  }

  /** Makes the next refresh due now. Call it when the list has probably changed. */
  refreshSoon() {
    if (this.#dueMs < Infinity) this.#dueMs = 0;
  }

  /** Fetches the list if that is due, and returns true if it has changed. */
  async refreshIfDue() {
    if (performance.now() < this.#dueMs) return false;
    let pauseMs = PAUSE_MS;
    this.#dueMs = Infinity;
    try {
      const version = await this.#client.directoryVersion();
      if (version === this.version) return false;
      const instruments = await this.#client.instruments();
      this.instruments = new Map(instruments.map((instrument) => [canonical(instrument.name), instrument]));
      this.version = version;
      pauseMs += instruments.length; // a long list costs the gateway more, so one that keeps growing is fetched less often
      return true;
    } finally {
      this.#dueMs = performance.now() + pauseMs;
    }
  }
}
