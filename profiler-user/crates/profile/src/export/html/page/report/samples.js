// One event's samples, and their sums for the range and the filters that are chosen.

/**
 * An entry of `data.events`.
 * @typedef {object} PageEvent
 * @property {string} name
 * @property {Unit} unit
 * @property {{samples: number, value: number}} total that of its samples
 * @property {number} headline the total that heads its table in the report
 * @property {boolean} isTimer
 * @property {boolean} isEstimate whether the headline is one
 * @property {boolean} hasBuilding
 * @property {boolean} isUnmeasured
 * @property {string[]} notMeasured
 * @property {string | null} idleNote
 * @property {Record<string, string[]>} notesByView
 */

/** @type {string[]} The parts of the time, as in the table of where it went. */
const PARTS = data.parts;
const SLOTS = data.timeline?.slots ?? 1;

/** @param {() => number} next */
function readFrames(next) {
  const [fn, file, line] = arrays(Uint32Array, next() + 1, 3);
  for (let frame = 1; frame < fn.length; frame++) {
    fn[frame] = next();
    file[frame] = next();
    line[frame] = next();
  }
  return { fn, file, line };
}

/** Frame 0 is the root's. */
const frames = readFrames(await unpack(data.frames));

/**
 * A frame's file and line, if it has them.
 * @param {number} frame
 * @returns {string | undefined}
 */
function sourceOf(frame) {
  const [file, line] = [data.files[frames.file[frame] - 1], frames.line[frame]];
  return file && (line ? `${file}:${line}` : file);
}

/**
 * A node's label is the heaviest of its frames. A detour says that a stack has another frame at that
 * node, and names the detour before it on the way from the root. Detour 0 is none.
 * @param {() => number} next
 */
function readDetours(next) {
  const [before, node, frame] = arrays(Int32Array, next() + 1, 3);
  for (let detour = 1; detour < node.length; detour++) {
    before[detour] = detour - next();
    node[detour] = next();
    frame[detour] = next();
  }
  return { before, node, frame };
}

/**
 * A leaf is the samples that agree in all that the page can tell apart. `Leaf` in page_tree.rs
 * explains the columns.
 * @param {() => number} next
 * @param {Tree} tree
 */
function readLeaves(next, { parent }) {
  const length = next();
  const [node, slot, source, work, detour, end, owner, line] = arrays(Int32Array, length, 8);
  const [samples, value, count, earlier] = arrays(Float64Array, length, 4);
  const above = (/** @type {number} */ at) => {
    for (let calls = next(); calls > 0; calls--) at = parent[at];
    return at;
  };
  for (let leaf = 0, at = 0; leaf < length; leaf++) {
    node[leaf] = at += next();
    slot[leaf] = next();
    source[leaf] = next();
    work[leaf] = next();
    detour[leaf] = next();
    earlier[leaf] = next();
    samples[leaf] = next();
    value[leaf] = next();
    count[leaf] = next();
    end[leaf] = above(at);
    owner[leaf] = above(at);
    line[leaf] = next();
  }
  const columns = { node, slot, source, work, detour, end, owner, line };
  return { length, ...columns, samples, value, count, earlier };
}

/**
 * Which samples count, and for how much.
 * @typedef {object} Selection
 * @property {[number, number] | null} range the first and the last slot
 * @property {Uint8Array} takesSource a flag for each of `data.sources`
 * @property {Uint8Array} takesWork a flag for each of `data.work`
 * @property {boolean} byCount
 */

/** The sums of each node of a tree. */
class NodeSums {
  /** @param {Samples} samples */
  constructor(samples) {
    this.samples = samples;
    // A node's `own` is that of the stacks that end in it. Its `self` is that of the stacks that
    // are blamed on it, as in every table of the report. Inlined code also keeps its own.
    const nodes = samples.tree.fn.length;
    this.own = new Float64Array(nodes);
    this.self = new Float64Array(nodes);
    this.ownCount = new Float64Array(nodes);
    this.total = new Float64Array(nodes);
    this.count = new Float64Array(nodes);
  }

  /** @param {Uint8Array} [isKept] a flag for each node, if only the stacks that end in some count */
  add(isKept) {
    const { own, self, ownCount, total, count } = this;
    const { tree, leaves, weight, taken } = this.samples;
    const [{ parent, fn }, { node, end, owner, samples }] = [tree, leaves];
    for (const sums of [own, self, ownCount]) sums.fill(0);
    for (const leaf of taken) {
      if (isKept && !isKept[node[leaf]]) continue;
      own[node[leaf]] += weight[leaf];
      ownCount[node[leaf]] += samples[leaf];
      self[owner[leaf]] += weight[leaf];
      if (functions[fn[end[leaf]]].isInlined) self[end[leaf]] += weight[leaf];
    }
    total.set(own);
    count.set(ownCount);
    for (let at = parent.length - 1; at > 0; at--) {
      if (count[at] === 0) continue;
      total[parent[at]] += total[at];
      count[parent[at]] += count[at];
    }
    return this;
  }
}

/** Every sum is of the selection that was made last. */
class Samples {
  /** @type {NodeSums | undefined} */
  #sums;
  /** @type {NodeSums | undefined} */
  #spareSums;
  #roomForTaken;

  /**
   * @param {() => number} next
   * @param {PageEvent} event
   */
  constructor(next, event) {
    this.event = event;
    this.tree = new Tree(next, (frame) => frames.fn[frame]);
    this.detours = readDetours(next);
    this.leaves = readLeaves(next, this.tree);
    /** The leaves that count. */
    this.taken = this.#roomForTaken = new Int32Array(this.leaves.length);
    /** What each of those counts for. */
    this.weight = new Float64Array(this.leaves.length);
    /** For each part, the weight in each slot, whatever the range. */
    this.series = arrays(Float64Array, SLOTS, PARTS.length);
    /** For each part, the weight in the range. */
    this.byPart = new Float64Array(PARTS.length);
    this.unit = event.unit;
    this.whole = 0;
  }

  /**
   * An event that was under way in the range counts, with as much of its time as lies within.
   * @param {Selection} selection
   */
  select({ range, takesSource, takesWork, byCount }) {
    const { slot, source, work, value, count, earlier, length } = this.leaves;
    const { weight, series, byPart } = this;
    const [first, last] = range ?? [0, SLOTS - 1];
    const partOf = Uint8Array.from(data.work, (/** @type {Work} */ entry) => entry.part);
    for (const sums of [byPart, ...series]) sums.fill(0);
    let taken = 0;
    for (let leaf = 0; leaf < length; leaf++) {
      if (!takesSource[source[leaf]] || !takesWork[work[leaf]]) continue;
      const inSlots = series[partOf[work[leaf]]];
      const own = byCount ? count[leaf] : value[leaf] - earlier[leaf] * count[leaf];
      let isWithin = slot[leaf] >= first && slot[leaf] <= last;
      let within = isWithin ? own : 0;
      inSlots[slot[leaf]] += own;
      for (let at = slot[leaf] - 1, left = earlier[leaf]; left > 0; at--) {
        const nanos = at === 0 ? left : Math.min(left, data.timeline.slot);
        left -= nanos;
        if (!byCount) inSlots[at] += nanos * count[leaf];
        if (at < first || at > last) continue;
        within = byCount ? own : within + nanos * count[leaf];
        isWithin = true;
      }
      if (!isWithin) continue;
      this.#roomForTaken[taken++] = leaf;
      byPart[partOf[work[leaf]]] += weight[leaf] = within;
    }
    this.taken = this.#roomForTaken.subarray(0, taken);
    this.unit = byCount ? "count" : this.event.unit;
    this.whole = byPart.reduce((sum, part) => sum + part, 0);
    return this;
  }

  /** Adds the selection up by node. */
  sum() {
    return (this.#sums ??= new NodeSums(this)).add();
  }

  /**
   * The same for the stacks that end in some nodes.
   * @param {Iterable<number>} nodes
   */
  sumEndingIn(nodes) {
    const isKept = new Uint8Array(this.tree.fn.length);
    for (const node of nodes) isKept[node] = 1;
    return (this.#spareSums ??= new NodeSums(this)).add(isKept);
  }
}
