// The boxes of a flame graph. A box finds its children when it is first drawn, so that the work
// depends on what is shown and not on the size of the tree.

/**
 * @typedef {object} Look
 * @property {string} colour
 * @property {number} [opacity]
 * @property {string} [strip] a second colour, along its lower edge
 */

class Box {
  /** @type {Box[] | undefined} */
  #children;

  /**
   * @param {Tree} tree
   * @param {Box | null} parent
   * @param {number} node the heaviest of those that it stands for
   * @param {number} value
   */
  constructor(tree, parent, node, value) {
    this.tree = tree;
    this.parent = parent;
    /** @type {number} */
    this.depth = parent ? parent.depth + 1 : 0;
    this.node = node;
    this.fn = tree.fn[node];
    this.name = functions[this.fn].name;
    this.value = value;
  }

  /** @returns {Look} */
  get look() {
    return { colour: this.tree.colourOf(this.node) };
  }

  /** Siblings with more of it come first. */
  get rank() {
    return this.value;
  }

  /** @returns {Box[]} */
  expand() {
    return [];
  }

  get children() {
    return (this.#children ??= this.expand().sort((a, b) => b.rank - a.rank || a.fn - b.fn));
  }

  /** The keys of the functions from below the root to here. */
  get path() {
    const path = [];
    for (let box = /** @type {Box} */ (this); box.parent; box = box.parent) {
      path.push(functionKey(box.fn));
    }
    return path.reverse();
  }

  /**
   * Goes along a path as far as there are samples.
   * @param {string[]} path
   */
  follow(path) {
    /** @type {Box} */
    let box = this;
    for (const key of path) {
      const child = box.children.find((callee) => functionKey(callee.fn) === key);
      if (!child) break;
      box = child;
    }
    return box;
  }
}

/**
 * A box as it is drawn. Neighbours that are too narrow to draw share an item, which has their number
 * as `narrow`, their sum as `value`, and their parent as its box.
 * @typedef {{box: Box, x: number, width: number, narrow?: number, value?: number}} Item
 */

/** The boxes around a zoomed one, in rows. */
class Layout {
  /**
   * @param {Box} zoomed
   * @param {number} full the value that fills the width
   * @param {number} width
   * @param {number} narrowest a fraction of the width
   */
  constructor(zoomed, full, width, narrowest) {
    this.width = width;
    this.least = full * narrowest;
    this.scale = full > 0 ? width / full : 0;
    this.isWhole = false;
    /** @type {Item[][]} */
    this.rows = [];
    for (let box = zoomed; box; box = box.parent) {
      const own = full > 0 ? Math.min(width, box.value * this.scale) : width;
      this.rows.push(own > 0 ? [{ box, x: 0, width: own }] : []);
    }
    this.rows.reverse();
  }

  extendTo(depth) {
    while (!this.isWhole && this.rows.length <= depth) {
      const row = [];
      for (const item of this.rows.at(-1)) if (!item.narrow) this.#addChildren(item, row);
      if (row.length > 0) this.rows.push(row);
      else this.isWhole = true;
    }
  }

  #addChildren({ box, x }, row) {
    const rest = { box, x, width: 0, narrow: 0, value: 0 };
    for (const child of box.children) {
      const width = child.value * this.scale;
      if (width > 0 && child.value >= this.least) {
        row.push({ box: child, x: rest.x, width });
        rest.x += width;
      } else if (child.value > 0) {
        rest.narrow++;
        rest.width += width;
        rest.value += child.value;
      }
    }
    if (rest.width > 0) row.push(rest);
  }

  at(x, depth) {
    return this.rows[depth]?.find((item) => x >= item.x && x < item.x + item.width);
  }
}
