// The controls that both pages have: the events' tabs, the search, the zoom's buttons and the keys.

/**
 * Returns a function that has `work` done before the next frame, and once however often it is called.
 * @param {() => void} work
 */
function oncePerFrame(work) {
  let request = 0;
  return () => {
    cancelAnimationFrame(request);
    request = requestAnimationFrame(work);
  };
}

/** A row of buttons, of which one is chosen. */
class Choice {
  #holder;
  #key;
  #values;
  #usual;

  /**
   * @param {HTMLElement} holder
   * @param {string} key its value in the address
   * @param {[string, (string | Node)[]][]} options each value with the content of its button
   * @param {string} usual the value that the address need not give
   */
  constructor(holder, key, options, usual) {
    [this.#holder, this.#key, this.#usual] = [holder, key, usual];
    this.#values = options.map(([value]) => value);
    const tabs = options.map(([value, content], index) => {
      const choose = () => address.set({ [key]: value === usual ? null : value });
      const tab = Object.assign(button("", content, choose), { role: "tab", value });
      tab.addEventListener("keydown", (event) => {
        const step = { ArrowLeft: options.length - 1, ArrowRight: 1 }[event.key];
        if (step && !event.altKey) this.press((index + step) % options.length);
      });
      return tab;
    });
    holder.append(...tabs);
  }

  /** @param {number} index */
  press(index) {
    const tab = this.#holder.querySelectorAll("button")[index];
    tab?.focus();
    tab?.click();
  }

  /** Marks the button that the address asks for, and returns its value. */
  show() {
    const chosen = address.oneOf(this.#key, [this.#usual, ...this.#values]);
    for (const tab of this.#holder.querySelectorAll("button")) {
      tab.ariaSelected = String(tab.value === chosen);
      tab.tabIndex = tab.value === chosen ? 0 : -1;
    }
    return chosen;
  }
}

/** A query is a part of a name in any case, or a whole name in quotes. */
class Search {
  #input = $("#search");
  #find = whenChanged();
  /** @type {Uint8Array | null} */
  #isMatch = null;

  /** @param {HTMLElement} graph it gets the focus when the search gives it up */
  constructor(graph) {
    const input = this.#input;
    const apply = () => address.set({ search: input.value || null }, input);
    input.addEventListener("input", oncePerFrame(apply));
    input.addEventListener("keydown", (event) => {
      if (event.key === "Escape") input.value = "";
      if (event.key !== "Escape" && event.key !== "Enter") return;
      event.preventDefault();
      graph.focus();
      apply();
    });
  }

  focus() {
    this.#input.focus();
    this.#input.select();
  }

  /** Returns a flag for each function, or null without a query. */
  show() {
    const typed = address.get("search") ?? "";
    this.#find([typed], () => {
      if (this.#input.value !== typed) this.#input.value = typed;
      const query = typed.trim();
      const [whole, part] = [/^"(.+)"$/.exec(query)?.[1], query.toLowerCase()];
      /** @type {(entry: PageFunction, fn: number) => number} */
      const flag = (entry, fn) => {
        if (fn === 0) return 0;
        if (whole) return Number(entry.name === whole);
        return Number((entry.lower ??= entry.name.toLowerCase()).includes(part));
      };
      this.#isMatch = query ? Uint8Array.from(functions, flag) : null;
    });
    return this.#isMatch;
  }
}

/** The zooms in the address. Each is a path from a graph's root, as the keys of its functions. */
class Zooms {
  #keys;
  /** @type {Changes[]} What the button Back returns to. */
  #earlier = [];

  /** @param {string[]} keys their values in the address */
  constructor(keys) {
    this.#keys = keys;
    $("#back").addEventListener("click", () => this.back());
    $("#reset").addEventListener("click", () => this.reset());
    addEventListener("popstate", () => (this.#earlier = []));
  }

  /** @param {string} key */
  path(key) {
    return address.get(key)?.split(".") ?? [];
  }

  /**
   * @param {string} key
   * @param {Box} box
   */
  zoomTo(key, box) {
    this.#go({ [key]: box.path.join(".") || null });
  }

  back() {
    address.set(this.#earlier.pop() ?? this.#each(() => null));
  }

  reset() {
    this.#go(this.#each(() => null));
  }

  show() {
    $("#reset").disabled = this.#keys.every((key) => address.get(key) === null);
    $("#back").disabled = $("#reset").disabled && this.#earlier.length === 0;
  }

  /** @param {Changes} changes */
  #go(changes) {
    if (Object.entries(changes).every(([key, value]) => value === address.get(key))) return;
    this.#earlier.push(this.#each((key) => address.get(key)));
    address.set(changes);
  }

  /** @param {(key: string) => string | null} valueOf */
  #each(valueOf) {
    return Object.fromEntries(this.#keys.map((key) => [key, valueOf(key)]));
  }
}

/**
 * @param {Search} search
 * @param {Choice} events
 * @param {Record<string, () => void>} own the page's other keys
 */
function listenToKeys(search, events, own) {
  addEventListener("keydown", (event) => {
    if (event.ctrlKey || event.metaKey || event.altKey) return;
    if (event.target instanceof Element && event.target.matches("#search, select")) return;
    if (event.key === "/") search.focus();
    else if (/^[1-9]$/.test(event.key)) events.press(Number(event.key) - 1);
    else if (Object.hasOwn(own, event.key)) own[event.key]();
    else return;
    event.preventDefault();
  });
}

/**
 * Shows the page now and after each change. A tree is unpacked when it is first needed.
 * @template T
 * @param {() => number[]} needed the indices of the trees that the view in the address needs
 * @param {(next: () => number, index: number) => T} read
 * @param {(trees: T[]) => void} show
 */
function start(needed, read, show) {
  /** @type {T[]} */
  const trees = [];
  const update = async () => {
    if ($("main").ariaBusy === "true" && !$("#loading")) return;
    for (let index; (index = needed().find((at) => !trees[at])) !== undefined;) {
      $("main").ariaBusy = "true";
      trees[index] = read(await unpack(data.trees[index]), index);
    }
    $("#loading")?.remove();
    show(trees);
    $("main").ariaBusy = "false";
  };
  address.listen(update);
  addEventListener("resize", update);
  matchMedia("(prefers-color-scheme: dark)").addEventListener("change", update);
  update();
}

/** @param {string[]} colours */
const legendItems = (colours) => colours.map((colour) => element("li", "", swatch(colour), colour));

/** The colours of places that this page's frames have. */
function usedColours() {
  const used = new Set(functions.map((entry) => entry.colour));
  return data.places.filter((/** @type {string} */ colour) => used.has(colour));
}
