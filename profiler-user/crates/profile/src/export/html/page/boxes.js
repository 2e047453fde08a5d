// The boxes of the flame graph, in either direction. A box finds its children when it is first
// drawn, so that the work depends on what is shown and not on the size of the tree.

class Box {
  #children;

  constructor(samples, parent, frame, value, count) {
    this.samples = samples;
    this.parent = parent;
    this.depth = parent ? parent.depth + 1 : 0;
    this.frame = frame;
    this.fn = frames.fn[frame];
    this.value = value;
    this.count = count;
  }

  // The heaviest first.
  get children() {
    return (this.#children ??= this.expand().sort((a, b) => b.value - a.value || a.fn - b.fn));
  }

  // The functions from below the root to here.
  get path() {
    const path = [];
    for (let box = this; box.parent; box = box.parent) path.push(box.fn);
    return path.reverse();
  }

  // Goes along `path` as far as there are samples.
  follow(path) {
    let box = this;
    for (const fn of path) {
      const child = box.children.find((callee) => callee.fn === fn);
      if (!child) break;
      box = child;
    }
    return box;
  }
}

// Its children are the functions that it calls.
class CallerBox extends Box {
  constructor(samples, parent = null, node = 0) {
    super(samples, parent, samples.frame[node], samples.total[node], samples.count[node]);
    this.node = node;
    this.own = samples.self[node];
  }

  expand() {
    const { end, count } = this.samples;
    const children = [];
    for (let node = this.node + 1; node < end[this.node]; node = end[node]) {
      if (count[node] > 0) children.push(new CallerBox(this.samples, this, node));
    }
    return children;
  }
}

// Its children are its callers. It owns a part of `walks`, each of which began at a node with
// samples of its own and is on its way to the root. Expanding a box moves its walks one step on,
// and sorts them by the function that they have reached.
class CalleeBox extends Box {
  static root(samples) {
    const { ownCount, total, count } = samples;
    const [start, next, spareStart, spareNext] = arrays(Int32Array, samples.leaves.node.length, 4);
    let length = 0;
    for (let node = 0; node < ownCount.length; node++) {
      if (ownCount[node] > 0) start[length] = next[length++] = node;
    }
    const walks = { start, next, spareStart, spareNext, childOf: new Array(functions.length) };
    const root = new CalleeBox(samples, null, 0, total[0], count[0]);
    return Object.assign(root, { walks, to: length });
  }

  walks = null;
  from = 0;
  to = 0;
  heaviest = 0;

  expand() {
    const { samples, walks, from, to } = this;
    const { start, next, spareStart, spareNext, childOf } = walks;
    const { fn, frame, parent, own, ownCount } = samples;
    const children = [];
    for (let at = from; at < to; at++) {
      const node = (spareNext[at] = next[at]);
      const first = (spareStart[at] = start[at]);
      if (node === 0) continue;
      let child = childOf[fn[node]];
      if (!child)
        children.push(
          (child = childOf[fn[node]] = new CalleeBox(samples, this, frame[node], 0, 0)),
        );
      child.value += own[first];
      child.count += ownCount[first];
      child.to++;
      if (own[first] > child.heaviest) {
        child.heaviest = own[first];
        child.frame = frame[node];
      }
    }
    let free = from;
    for (const child of children) {
      const length = child.to;
      child.walks = walks;
      child.from = child.to = free;
      free += length;
    }
    for (let at = from; at < to; at++) {
      const node = spareNext[at];
      if (node === 0) continue;
      const place = childOf[fn[node]].to++;
      start[place] = spareStart[at];
      next[place] = parent[node];
    }
    for (const child of children) childOf[child.fn] = undefined;
    return children;
  }
}

// The boxes around `zoomed` in rows, as {box, x, width}. Neighbours that are too narrow to draw
// share an item, which has `narrow`, their number, and their parent as its box.
class Layout {
  // `narrowest` is a fraction of the width.
  constructor(zoomed, width, narrowest) {
    this.least = zoomed.value * narrowest;
    this.scale = zoomed.value > 0 ? width / zoomed.value : 0;
    this.isWhole = false;
    this.rows = [];
    for (let box = zoomed; box; box = box.parent) this.rows.push([{ box, x: 0, width }]);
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
      } else {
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
