// One event's stacks of both recordings in one tree, and its boxes in the graph of either.

class ChangeTree extends Tree {
  /**
   * `pack_tree` in diff/html.rs explains the columns.
   * @param {() => number} next
   * @param {{exposures: number[]}} event
   */
  constructor(next, { exposures }) {
    super(next, (label) => label);
    const nodes = this.fn.length;
    /** Each node's total, in the old recording and in the new. */
    this.totals = arrays(Float64Array, nodes, 2);
    this.change = new Int32Array(nodes);
    this.strength = new Int32Array(nodes);
    this.totalWords = new Int32Array(nodes);
    this.selfWords = new Int32Array(nodes);
    for (let node = 0; node < nodes; node++) {
      for (const side of [0, 1]) this.totals[side][node] = next() / exposures[side] || 0;
      this.change[node] = next();
      this.strength[node] = next();
      this.totalWords[node] = next();
      this.selfWords[node] = next();
    }
  }
}

const isColouredByPlace = () => address.get("colour") === "place";

/** Both graphs have every box, in the same order, though it has no width where it has no samples. */
class ChangeBox extends Box {
  /**
   * @param {ChangeTree} tree
   * @param {number} side 0 for the old recording, and 1 for the new
   * @param {ChangeBox | null} parent
   * @param {number} node
   */
  constructor(tree, side, parent, node) {
    super(tree, parent, node, tree.totals[side][node]);
    this.tree = tree;
    this.side = side;
  }

  get look() {
    const { tree, node } = this;
    const [place, change] = [tree.colourOf(node), data.changes[tree.change[node]].colour];
    const hasChanged = tree.change[node] > 0;
    if (isColouredByPlace()) return { colour: place, strip: hasChanged ? change : undefined };
    return { colour: change, opacity: tree.strength[node] / 100, strip: this.parent && place };
  }

  get rank() {
    return this.tree.totals[0][this.node] + this.tree.totals[1][this.node];
  }

  expand() {
    const { tree, side } = this;
    const children = [];
    for (let node = this.node + 1; node < tree.end[this.node]; node = tree.end[node]) {
      children.push(new ChangeBox(tree, side, this, node));
    }
    return children;
  }
}

/** @type {FlameOwner["describe"]} */
function describe(item) {
  if (item.narrow) return [`${counted(item.narrow, "frame")} too narrow to draw`, []];
  const { tree, node, name, fn, parent } = /** @type {ChangeBox} */ (item.box);
  const { place, isApplication } = functions[fn];
  const details = (isApplication ? ", application" : "") + (tree.isPaging[node] ? ", paging" : "");
  /** @type {Description[1]} */
  const rows = [
    ["total", data.words[tree.totalWords[node]]],
    ["self", data.words[tree.selfWords[node]]],
    ["change", data.changes[tree.change[node]].meaning],
    ["place", parent && place + details],
    ["marker", markerMeaning(functions[fn])],
  ];
  return [name, rows];
}
