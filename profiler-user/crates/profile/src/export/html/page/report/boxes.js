// The boxes of the report's graph, in either direction. Each direction has a zoom of its own, and
// shows only the stacks that are in the zoom of the other.

class SampleBox extends Box {
  /**
   * @param {NodeSums} sums
   * @param {SampleBox | null} parent
   * @param {number} node
   */
  constructor(sums, parent, node) {
    super(sums.samples.tree, parent, node, 0);
    this.sums = sums;
    this.count = 0;
    this.own = 0;
  }
}

/** Its children are the functions that it calls. */
class CallerBox extends SampleBox {
  /**
   * @param {NodeSums} sums
   * @param {string[]} invertedZoom
   */
  static root(sums, invertedZoom) {
    const zoomed = invertedZoom.length > 0 ? CalleeBox.root(sums, []).follow(invertedZoom) : null;
    if (!(zoomed instanceof CalleeBox && zoomed.parent)) return new CallerBox(sums, null, 0);
    const root = new CallerBox(sums.samples.sumEndingIn(zoomed.ends), null, 0);
    const calls = [];
    for (let box = /** @type {Box} */ (zoomed); box.parent; box = box.parent) calls.push(box.name);
    if (calls.length > 3) calls.splice(1, calls.length - 2, "…");
    return Object.assign(root, { name: `stacks that end in ${calls.join(" → ")}` });
  }

  /**
   * @param {NodeSums} sums
   * @param {SampleBox | null} parent
   * @param {number} node
   */
  constructor(sums, parent, node) {
    super(sums, parent, node);
    [this.value, this.count, this.own] = [sums.total[node], sums.count[node], sums.self[node]];
  }

  expand() {
    const [{ end }, { count }] = [this.tree, this.sums];
    const children = [];
    for (let node = this.node + 1; node < end[this.node]; node = end[node]) {
      if (count[node] > 0) children.push(new CallerBox(this.sums, this, node));
    }
    return children;
  }
}

/**
 * Each walk began at a node with samples of its own, and is on its way to the root.
 * @typedef {object} Walks
 * @property {Int32Array} start
 * @property {Int32Array} next
 * @property {Int32Array} spareStart
 * @property {Int32Array} spareNext
 * @property {(CalleeBox | undefined)[]} childOf by function, while a box is expanded
 */

/**
 * Its children are its callers. It owns a part of the walks. Expanding it moves those one step on,
 * and sorts them by the function that they have reached.
 */
class CalleeBox extends SampleBox {
  /**
   * @param {NodeSums} sums
   * @param {string[]} zoom
   */
  static root(sums, zoom) {
    const zoomed = /** @type {CallerBox} */ (CallerBox.root(sums, []).follow(zoom));
    const [start, next, spareStart, spareNext] = arrays(Int32Array, sums.samples.taken.length, 4);
    const root = new CalleeBox(sums, null, 0);
    for (let node = zoomed.node, end = zoomed.tree.end[node]; node < end; node++) {
      if (sums.ownCount[node] > 0) start[root.to] = next[root.to++] = node;
    }
    root.walks = { start, next, spareStart, spareNext, childOf: new Array(functions.length) };
    [root.value, root.count] = [zoomed.value, zoomed.count];
    if (zoomed.parent) root.name = `stacks through ${zoomed.name}`;
    return root;
  }

  /** @type {Walks} */
  walks = null;
  from = 0;
  to = 0;
  heaviest = 0;

  /** The nodes in which its stacks end. */
  get ends() {
    return this.walks.start.subarray(this.from, this.to);
  }

  expand() {
    const { sums, walks, from, to } = this;
    const { start, next, spareStart, spareNext, childOf } = walks;
    const [{ fn, parent }, { own, ownCount }] = [this.tree, sums];
    const children = [];
    for (let at = from; at < to; at++) {
      const node = (spareNext[at] = next[at]);
      const first = (spareStart[at] = start[at]);
      if (node === 0) continue;
      let child = childOf[fn[node]];
      if (!child) children.push((child = childOf[fn[node]] = new CalleeBox(sums, this, node)));
      child.value += own[first];
      child.count += ownCount[first];
      child.to++;
      if (own[first] > child.heaviest) {
        child.heaviest = own[first];
        child.node = node;
      }
    }
    let free = from;
    for (const child of children) {
      const length = child.to;
      child.walks = walks;
      child.from = child.to = free;
      free += length;
    }
    // The walks that have reached the root come last.
    for (let at = from; at < to; at++) {
      const node = spareNext[at];
      const place = node === 0 ? free++ : childOf[fn[node]].to++;
      start[place] = spareStart[at];
      next[place] = parent[node];
    }
    for (const child of children) childOf[child.fn] = undefined;
    return children;
  }
}

/** @type {FlameOwner["describe"]} */
function describe(item, zoomed) {
  const box = /** @type {SampleBox} */ (item.box);
  const { unit, whole } = box.sums.samples;
  const value = item.narrow ? item.value : box.value;
  const isInZoom = zoomed.value < whole && (item.narrow || box.depth > zoomed.depth);
  const ofZoom = isInZoom ? `, ${percent(value, zoomed.value)} of the zoom` : "";
  /** @type {Description[1]} */
  const figures = [
    [UNITS[unit].noun, amount(value, unit)],
    ["share", percent(value, whole) + ofZoom],
  ];
  if (item.narrow) return [`${counted(item.narrow, "frame")} too narrow to draw`, figures];
  const { place, image, isInlined } = functions[box.fn];
  const details = (isInlined ? ", inlined" : "") + (box.tree.isPaging[box.node] ? ", paging" : "");
  figures.push(
    ["self", box.own > 0 && `${amount(box.own, unit)}, ${percent(box.own, whole)}`],
    ["samples", grouped(box.count)],
    ["place", box.parent && place + details],
    ["marker", markerMeaning(functions[box.fn])],
    ["image", image],
    ["source", sourceOf(box.tree.label[box.node])],
  );
  return [box.name, figures];
}
