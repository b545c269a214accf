// The token and its prompt. It lasts as long as the tab, and never goes in a URL.

import { byId, setText } from "./dom.js";

const KEY = "bookcast-token";

/** A browser that blocks storage throws at its very name. Then a reload asks again. */
function storage() {
  try {
    return sessionStorage;
  } catch {
    return null;
  }
}

export class Token {
  value = storage()?.getItem(KEY) ?? null;
  #dialog = /** @type {HTMLDialogElement} */ (byId("token-dialog"));

  /** @param {() => void} onChange */
  constructor(onChange) {
    const input = /** @type {HTMLInputElement} */ (byId("token"));
    byId("change-token").hidden = !this.value;
    byId("change-token").onclick = () => this.ask("");
    byId("token-cancel").onclick = () => this.#dialog.close();
    byId("token-form").onsubmit = (event) => {
      event.preventDefault();
      [this.value, input.value] = [input.value.trim(), ""];
      storage()?.setItem(KEY, this.value);
      this.#dialog.close();
      onChange();
    };
  }

  /** @param {string} reason */
  ask(reason) {
    byId("change-token").hidden = false;
    setText(byId("token-reason"), reason);
    if (!this.#dialog.open) this.#dialog.showModal();
  }
}
