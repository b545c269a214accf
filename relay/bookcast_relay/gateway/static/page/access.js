// The token, its prompt and its rights. The token is kept only for this tab, and never goes in a URL.

import { canonical, matcher } from "../client/names.js";
import { byId, setText } from "./dom.js";
import { HttpError, getJson } from "./http.js";

/** @typedef {{name: string, instruments: string[], admin: boolean}} Grant */

const KEY = "bookcast-token";
const PAUSE_MS = 2000;
const PAUSE_MS_MAX = 60_000;

/** A browser that blocks storage throws when `sessionStorage` is read. The token is then asked for at each load. */
function storage() {
  try {
    return sessionStorage;
  } catch {
    return null;
  }
}

export class Access {
  token = storage()?.getItem(KEY) ?? null;
  /** Null unless the gateway has accepted a token. @type {Grant | null} */
  grant = null;
  #dialog = /** @type {HTMLDialogElement} */ (byId("token-dialog"));
  #prompted = false;
  #pauseMs = PAUSE_MS;
  #dueMs = 0;
  #onToken;
  #onGrant;

  /** @param {() => void} onToken @param {() => void} onGrant called each time that the rights have been read */
  constructor(onToken, onGrant) {
    const input = /** @type {HTMLInputElement} */ (byId("token"));
    this.#onToken = onToken;
    this.#onGrant = onGrant;
    byId("change-token").onclick = () => this.#prompt("");
    byId("sign-out").onclick = () => this.#setToken(null);
    byId("token-cancel").onclick = () => this.#dialog.close();
    this.#dialog.onclose = () => (input.value = "");
    byId("token-form").onsubmit = (event) => {
      event.preventDefault();
      this.#dialog.close();
      this.#setToken(input.value.trim() || null);
      input.value = "";
    };
    this.#draw();
  }

  /** Once for each token, so that whoever cancels the prompt is left in peace. @param {string} reason */
  ask(reason) {
    if (!this.#prompted) this.#prompt(reason);
    this.#prompted = true;
    this.#draw();
  }

  /** Why the token's patterns leave a name out, if they do. @param {string} name */
  exclusion(name) {
    const { grant } = this;
    if (!grant || grant.instruments.some((pattern) => matcher(pattern)(canonical(name)))) return null;
    return `${name} is outside the token of ${grant.name}, which allows only ${grant.instruments.join(", ")}`;
  }

  /** Called repeatedly while access is denied, so that a new grant takes effect without a reload. */
  refreshIfDue() {
    if (performance.now() >= this.#dueMs) this.refresh();
  }

  async refresh() {
    const { token } = this;
    if (!token) return;
    this.#dueMs = Infinity;
    const answer = await getJson("access", token).catch((error) => error);
    if (token !== this.token) return;
    const refused = answer instanceof HttpError && answer.status === 401;
    // The gateway counts each refusal for its operator, so a token that it does not know is tried ever more rarely.
    this.#pauseMs = refused ? Math.min(2 * this.#pauseMs, PAUSE_MS_MAX) : PAUSE_MS;
    this.#dueMs = performance.now() + this.#pauseMs;
    if (answer instanceof Error && !refused) return;
    if (!refused && this.#prompted && !this.grant) this.#dialog.close();
    [this.grant, this.#prompted] = refused ? [null, this.#prompted] : [answer, false];
    if (refused) this.ask(answer.message);
    this.#draw();
    this.#onGrant();
  }

  /** @param {string | null} token */
  #setToken(token) {
    if (token) storage()?.setItem(KEY, token);
    else storage()?.removeItem(KEY);
    [this.token, this.grant, this.#prompted, this.#pauseMs, this.#dueMs] = [token, null, false, PAUSE_MS, 0];
    this.#draw();
    this.#onToken();
  }

  /** @param {string} reason */
  #prompt(reason) {
    setText(byId("token-reason"), reason);
    if (!this.#dialog.open) this.#dialog.showModal();
  }

  #draw() {
    byId("sign-out").hidden = !this.token;
    byId("change-token").hidden = !this.token && !this.#prompted;
    setText(byId("change-token"), this.grant?.name || "Sign in");
  }
}
