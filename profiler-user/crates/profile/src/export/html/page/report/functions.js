// The table of the functions in the selection.

const FIRST_ROWS = 12;

/**
 * Each function's weights. Recursion counts once in its total.
 * @param {NodeSums} sums
 */
function byFunction({ samples, count, self, total: ofNode }) {
  const { fn, end } = samples.tree;
  const [own, total] = arrays(Float64Array, functions.length, 2);
  const countedUntil = new Int32Array(functions.length);
  /** @type {number[]} */
  const used = [];
  for (let node = 1; node < fn.length; node = count[node] > 0 ? node + 1 : end[node]) {
    if (count[node] === 0) continue;
    const id = fn[node];
    own[id] += self[node];
    if (node < countedUntil[id]) continue;
    if (countedUntil[id] === 0) used.push(id);
    total[id] += ofNode[node];
    countedUntil[id] = end[node];
  }
  /** @param {number} id */
  const hasRow = (id) => !functions[id].isInlined && (own[id] > 0 || !functions[id].isEventMarker);
  return { used, own, total, hasRow };
}

class FunctionTable {
  #fold = new Fold("rows", FIRST_ROWS, $("#more"));
  /** @type {NodeSums} */
  #sums;
  /** @type {ReturnType<typeof byFunction>} */
  #usage;
  /** @type {Float64Array | undefined} The own weight of each frame of an application. */
  #selfByLine;

  constructor() {
    for (const order of ["self", "total"]) {
      const sort = order === data.opening.sort ? null : order;
      $(`#by-${order}`).addEventListener("click", () => address.set({ sort }));
    }
  }

  /** @param {NodeSums} sums */
  take(sums) {
    [this.#sums, this.#usage, this.#selfByLine] = [sums, byFunction(sums), undefined];
  }

  /**
   * The functions that match. Without a search, these are all but an event's markers and inlined
   * functions, whose time is in those that hold them.
   * @param {Uint8Array | null} isMatch
   */
  listed(isMatch) {
    return this.#usage.used.filter((fn) => isMatch?.[fn] ?? this.#usage.hasRow(fn));
  }

  /** @param {Uint8Array | null} isMatch */
  show(isMatch) {
    const [{ own, total }, listed, rows] = [this.#usage, this.listed(isMatch), this.#fold.rows];
    const chosen = address.oneOf("sort", [data.opening.sort, "self", "total"]);
    const [first, second] = chosen === "self" ? [own, total] : [total, own];
    // Sorting numbers is far quicker than sorting by a comparison, so that finds the cut.
    const least = new Float64Array(listed.map((fn) => first[fn])).sort().at(-rows) ?? 0;
    const top = listed.filter((fn) => first[fn] >= least);
    top.sort((a, b) => first[b] - first[a] || second[b] - second[a] || a - b).splice(rows);
    replaceRows(
      $("#functions tbody"),
      top.map((fn) => this.#row(fn)),
    );
    fillNames([...$("#functions").querySelectorAll(".name span")]);
    for (const order of ["self", "total"]) {
      $(`#by-${order}`).parentNode.ariaSort = order === chosen ? "descending" : null;
    }
    $("#listed").textContent = isMatch
      ? `Only what matches the search.`
      : "Choose a function to see its hot lines.";
    this.#fold.offer(listed.length);
  }

  /** @param {number} fn */
  #row(fn) {
    const { name, place, image, isInlined, isApplication, colour } = functions[fn];
    const { unit, whole } = this.#sums.samples;
    const weights = [this.#usage.own[fn], this.#usage.total[fn]];
    const [search, isChosen] = [`"${name}"`, address.get("search") === `"${name}"`];
    const cell = nameCell(name, colour, () => address.set({ search: isChosen ? null : search }));
    cell.firstElementChild.ariaPressed = String(isChosen);
    cell.classList.toggle("inlined", isInlined);
    const source = isApplication && sourceOf(this.#hottestFrame(fn));
    const file = source ? source.split("/").at(-1) : image;
    const where = isInlined ? `${place}, inlined` : place;
    const extras = [where, file].map((text) => element("td", "extra", text));
    if (source) extras[1].title = source;
    const figures = weights.flatMap((value) => shareCells(value, whole, unit));
    return element("tr", "", ...figures, cell, ...extras);
  }

  /**
   * The frame that has most of a function's own time, or else the heaviest of its heaviest node.
   * @param {number} fn
   */
  #hottestFrame(fn) {
    const { tree, leaves, taken, weight } = this.#sums.samples;
    if (!this.#selfByLine) {
      this.#selfByLine = new Float64Array(frames.fn.length);
      for (const leaf of taken) this.#selfByLine[leaves.line[leaf]] += weight[leaf];
    }
    /** @type {(ids: ArrayLike<number>, weights: Float64Array) => number} */
    const heaviest = (ids, weights) => {
      let best = 0;
      for (let at = 1; at < ids.length; at++) {
        if (ids[at] === fn && weights[at] > (best && weights[best])) best = at;
      }
      return best;
    };
    return heaviest(frames.fn, this.#selfByLine) || tree.label[heaviest(tree.fn, this.#sums.total)];
  }
}
