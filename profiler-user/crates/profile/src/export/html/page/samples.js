// Unpacks the call trees into typed arrays, and adds up their samples.

const data = JSON.parse($("#data").textContent);

// The parts of the time, as in the table of where it went.
const PARTS = ["enclave", "host", "kernel", "paging", "profiler"];

// Function 0 and frame 0 are the root's. The inlined copies of a function are one of their own.
const functions = [["all", "none", "", false, false, false], ...data.functions].map(
  ([name, place, image, isMarker, isInlined, isApplication]) => {
    const colour = isApplication ? "application" : place;
    return { name, place, image, isMarker, isInlined, isApplication, colour };
  },
);

// Returns a function that gives the next number each time.
async function unpack(text) {
  const binary = atob(text);
  const zlib = new Uint8Array(binary.length);
  for (let at = 0; at < zlib.length; at++) zlib[at] = binary.charCodeAt(at);
  const stream = new Response(zlib).body.pipeThrough(new DecompressionStream("deflate"));
  const bytes = new Uint8Array(await new Response(stream).arrayBuffer());
  let at = 0;
  return () => {
    let number = 0;
    for (let scale = 1; ; scale *= 128) {
      const byte = bytes[at++];
      number += (byte & 127) * scale;
      if (!(byte & 128)) return number;
    }
  };
}

const arrays = (Type, length, count) => Array.from({ length: count }, () => new Type(length));

function readFrames(next) {
  const [fn, file, line] = arrays(Uint32Array, next() + 1, 3);
  for (let frame = 1; frame < fn.length; frame++) {
    fn[frame] = next();
    file[frame] = next();
    line[frame] = next();
  }
  return { fn, file, line };
}

const frames = readFrames(await unpack(data.frames));

// A frame's file and line, if it has them.
function sourceOf(frame) {
  const [file, line] = [data.files[frames.file[frame] - 1], frames.line[frame]];
  return file && (line ? `${file}:${line}` : file);
}

// The nodes from N + 1 to before end[N] are all that node N calls. A leaf is a node's samples in
// one slot of time. They are the own time of the node `owner`, and in an application of its frame
// `line`.
function readTree(next) {
  const [nodes, leaves] = [next(), next()];
  const [parent, end, frame, fn] = arrays(Int32Array, nodes, 4);
  end.fill(nodes);
  let height = 1;
  for (let node = 1, depth = 0; node < nodes; node++) {
    let caller = node - 1;
    for (let returns = next(); returns > 0; returns--, depth--) {
      end[caller] = node;
      caller = parent[caller];
    }
    parent[node] = caller;
    frame[node] = next();
    fn[node] = frames.fn[frame[node]];
    height = Math.max(height, ++depth + 1);
  }
  const [node, slot, part, owner, line] = arrays(Int32Array, leaves, 5);
  const [samples, value] = arrays(Float64Array, leaves, 2);
  for (let leaf = 0, at = 0; leaf < leaves; leaf++) {
    node[leaf] = at += next();
    slot[leaf] = next();
    part[leaf] = next();
    samples[leaf] = next();
    value[leaf] = next();
    owner[leaf] = at;
    for (let calls = next(); calls > 0; calls--) owner[leaf] = parent[owner[leaf]];
    line[leaf] = next();
  }
  const columns = { node, slot, part, samples, value, owner, line };
  return { parent, end, frame, fn, height, leaves: columns };
}

// One event's samples. Every sum is of the range that was selected last.
class Samples {
  constructor(tree, event) {
    Object.assign(this, tree, { unit: event.unit, recorded: event.total.samples });
    // A node's `own` is that of the stacks that end in it. Its `self` is that of the stacks that
    // are blamed on it, as in every table of the report. Inlined code also keeps its own.
    const sums = arrays(Float64Array, tree.fn.length, 5);
    [this.own, this.self, this.ownCount, this.total, this.count] = sums;
    this.selfByLine = new Float64Array(frames.fn.length);
    // For each part, the value in each slot.
    this.series = arrays(Float64Array, data.timeline?.slots ?? 1, PARTS.length);
    const { node, slot, part, value } = tree.leaves;
    for (let leaf = 0; leaf < node.length; leaf++) {
      this.series[part[leaf]][data.timeline ? slot[leaf] : 0] += value[leaf];
    }
  }

  // `range` is the first and the last slot, or null for all.
  select(range) {
    const { own, self, selfByLine, ownCount, total, count, parent, fn } = this;
    const { node, slot, samples, value, owner, line } = this.leaves;
    const [first, last] = range ?? [0, 0xffff];
    for (const sums of [own, self, selfByLine, ownCount]) sums.fill(0);
    for (let leaf = 0; leaf < node.length; leaf++) {
      if (slot[leaf] < first || slot[leaf] > last) continue;
      own[node[leaf]] += value[leaf];
      ownCount[node[leaf]] += samples[leaf];
      self[owner[leaf]] += value[leaf];
      selfByLine[line[leaf]] += value[leaf];
      if (functions[fn[node[leaf]]].isInlined) self[node[leaf]] += value[leaf];
    }
    total.set(own);
    count.set(ownCount);
    for (let at = parent.length - 1; at > 0; at--) {
      if (count[at] === 0) continue;
      total[parent[at]] += total[at];
      count[parent[at]] += count[at];
    }
  }

  // Recursion counts once in a function's total.
  byFunction() {
    const { fn, end, count } = this;
    const [own, total] = arrays(Float64Array, functions.length, 2);
    const countedUntil = new Int32Array(functions.length);
    const used = [];
    for (let node = 1; node < fn.length; node = count[node] > 0 ? node + 1 : end[node]) {
      if (count[node] === 0) continue;
      const id = fn[node];
      own[id] += this.self[node];
      if (node < countedUntil[id]) continue;
      if (countedUntil[id] === 0) used.push(id);
      total[id] += this.total[node];
      countedUntil[id] = end[node];
    }
    return { used, own, total };
  }

  // The frame that has most of a function's own time, or else the heaviest of its heaviest node.
  hottestFrame(id) {
    const { fn, frame, total, selfByLine } = this;
    const heaviest = (ids, weights) => {
      let best = 0;
      for (let at = 1; at < ids.length; at++) {
        if (ids[at] === id && weights[at] > (best && weights[best])) best = at;
      }
      return best;
    };
    return heaviest(frames.fn, selfByLine) || frame[heaviest(fn, total)];
  }

  // The value of the samples that have any of these functions anywhere.
  matched(isMatch) {
    const { fn, end, total } = this;
    let sum = 0;
    for (let node = 1; node < fn.length; node = isMatch[fn[node]] ? end[node] : node + 1) {
      if (isMatch[fn[node]]) sum += total[node];
    }
    return sum;
  }
}
