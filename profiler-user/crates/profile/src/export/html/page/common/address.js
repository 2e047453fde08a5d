// The view lives in the address, after its `#`, so it outlasts a reload, goes back and forward with
// the browser, and can be sent to somebody. Anybody can write an address, so each value is checked
// where it is used, and none but the search is ever shown.

/** @typedef {Record<string, string | number | null | undefined>} Changes null removes a value */

class Address {
  #values = new URLSearchParams(location.hash.slice(1));
  /** @type {unknown} */
  #gesture;
  /** @type {() => void} */
  #changed = () => {};

  /** @param {() => void} changed it is called after each change, whoever has made it */
  listen(changed) {
    this.#changed = changed;
    addEventListener("popstate", () => {
      this.#values = new URLSearchParams(location.hash.slice(1));
      this.#gesture = undefined;
      changed();
    });
  }

  /** @param {string} key */
  get(key) {
    return this.#values.get(key);
  }

  /**
   * The value if it is one of `allowed`, and else the first of those.
   * @template {string} T
   * @param {string} key
   * @param {T[]} allowed
   */
  oneOf(key, allowed) {
    return allowed.find((value) => value === this.get(key)) ?? allowed[0];
  }

  /**
   * Changes the view, as one step of the browser's history.
   * @param {Changes} changes
   * @param {unknown} [gesture] changes in a row with the same one, such as typing, are one step
   */
  set(changes, gesture) {
    this.preview(changes);
    const hash = String(this.#values).replaceAll("%2C", ",").replaceAll("%3A", ":");
    if (hash === location.hash.slice(1)) return;
    const continues = gesture !== undefined && gesture === this.#gesture;
    this.#gesture = gesture;
    try {
      history[continues ? "replaceState" : "pushState"](null, "", `#${hash}`);
    } catch {
      // A sandboxed frame has no history, and a browser limits how often it may change.
    }
  }

  /**
   * Changes the view, but not yet the address.
   * @param {Changes} changes
   */
  preview(changes) {
    for (const [key, value] of Object.entries(changes)) {
      if (value === null || value === undefined) this.#values.delete(key);
      else this.#values.set(key, String(value));
    }
    this.#changed();
  }
}

const address = new Address();

/**
 * A few letters that stand for a text in the address, and do so in the page of any recording.
 * @param {string} text
 */
function shortKey(text) {
  let hash = 0x811c9dc5;
  for (let at = 0; at < text.length; at++) hash = Math.imul(hash ^ text.charCodeAt(at), 0x1000193);
  return (hash >>> 0).toString(36);
}

/** How many rows a table shows, and its button for more. */
class Fold {
  static #STEP = 100;
  /** More than this would keep the page busy for many seconds after each change. */
  static #MOST = 100_000;

  #key;
  #first;

  /**
   * @param {string} key its value in the address
   * @param {number} first the rows at the start
   * @param {HTMLButtonElement} more
   */
  constructor(key, first, more) {
    [this.#key, this.#first] = [key, first];
    this.more = more;
    const next = () => Math.max(this.rows + Fold.#STEP, 2 * this.rows);
    more.addEventListener("click", () => address.set({ [key]: next() }));
  }

  get rows() {
    return clamp(Math.floor(Number(address.get(this.#key))) || 0, this.#first, Fold.#MOST);
  }

  /** @param {number} length the rows that there are */
  offer(length) {
    this.more.hidden = length <= this.rows;
    this.more.textContent = `And ${grouped(length - this.rows)} more`;
  }
}

/**
 * Returns a function that does some work only if what it depends on has changed since the last time.
 * @returns {(inputs: unknown[], work: () => void) => void}
 */
function whenChanged() {
  /** @type {unknown[] | undefined} */
  let latest;
  return (inputs, work) => {
    if (latest && inputs.every((input, at) => input === latest[at])) return;
    latest = inputs;
    work();
  };
}
