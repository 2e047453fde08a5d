// Unpacks the page's functions and the shape of its call trees.

const data = JSON.parse($("#data").textContent);

/**
 * The inlined copies of a function are one of their own.
 * @typedef {object} PageFunction
 * @property {string} name
 * @property {string} place
 * @property {string} image
 * @property {boolean} isMarker
 * @property {boolean} isInlined
 * @property {boolean} isApplication
 * @property {boolean} startsPaging whether it and the kernel's code below it are paging
 * @property {boolean} isEventMarker whether it only repeats a row of its event's table
 * @property {string} colour
 * @property {string} [lower] its name in lower case, once a search has needed that
 * @property {string} [key] what stands for it in the address, once that has been needed
 */

/** @type {PageFunction[]} Function 0 is the root's. */
const functions = [["all", "neutral", ""], ...data.functions].map(
  ([name, place, image, isMarker, isInlined, isApplication, startsPaging, isEventMarker]) => {
    const colour = isApplication ? "application" : startsPaging ? "paging" : place;
    const flags = { isMarker, isInlined, isApplication, startsPaging, isEventMarker };
    return { name, place, image, colour, ...flags };
  },
);

/** @param {number} fn */
function functionKey(fn) {
  const { name, place, image, isInlined } = functions[fn];
  return (functions[fn].key ??= shortKey([name, place, image, isInlined].join("\n")));
}

/**
 * @param {string} text
 * @returns {Promise<() => number>} a function that gives the next number each time
 */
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

/** @type {<T>(Type: new (length: number) => T, length: number, count: number) => T[]} */
const arrays = (Type, length, count) => Array.from({ length: count }, () => new Type(length));

/** A call tree. The nodes from N + 1 to before end[N] are all that node N calls. */
class Tree {
  /** @type {[string, string[]] | undefined} The latest question to `nearestPath`, and its answer. */
  #nearest;

  /**
   * @param {() => number} next
   * @param {(label: number) => number} functionOf
   */
  constructor(next, functionOf) {
    const nodes = next();
    const [parent, end, label, fn] = arrays(Int32Array, nodes, 4);
    const isPaging = new Uint8Array(nodes);
    end.fill(nodes);
    let height = 1;
    for (let node = 1, depth = 0; node < nodes; node++) {
      let caller = node - 1;
      for (let returns = next(); returns > 0; returns--, depth--) {
        end[caller] = node;
        caller = parent[caller];
      }
      parent[node] = caller;
      label[node] = next();
      fn[node] = functionOf(label[node]);
      const { startsPaging, place } = functions[fn[node]];
      if (startsPaging || (isPaging[caller] && place === "kernel")) isPaging[node] = 1;
      height = Math.max(height, ++depth + 1);
    }
    this.parent = parent;
    this.end = end;
    this.label = label;
    this.fn = fn;
    this.isPaging = isPaging;
    this.height = height;
  }

  /** @param {number} node */
  colourOf(node) {
    return this.isPaging[node] ? "paging" : functions[this.fn[node]].colour;
  }

  /**
   * Finds a zoom that was made in another event or recording, whose outer or inner frames may differ.
   * @param {string[]} path
   * @returns {string[]} it leads to the end of the longest run of calls that the tree shares with `path`
   */
  nearestPath(path) {
    if (this.#nearest?.[0] !== String(path)) {
      this.#nearest = [String(path), this.#has(path) ? path : this.#longestShared(path)];
    }
    return this.#nearest[1];
  }

  /** @param {string[]} path */
  #has(path) {
    const { fn, end } = this;
    let node = 0;
    return path.every((key) => {
      const limit = end[node++];
      while (node < limit && functionKey(fn[node]) !== key) node = end[node];
      return node < limit;
    });
  }

  /** @param {string[]} path */
  #longestShared(path) {
    const { fn, parent } = this;
    const firstIndex = new Map([...path.entries()].reverse().map(([index, key]) => [key, index]));
    // For each node, these are its index in the path, and the length of the run that ends in it.
    const [index, run] = arrays(Int32Array, fn.length, 2);
    let best = 0;
    for (let node = 1; node < fn.length; node++) {
      const [key, caller] = [functionKey(fn[node]), parent[node]];
      if (run[caller] > 0 && path[index[caller] + 1] === key) {
        [index[node], run[node]] = [index[caller] + 1, run[caller] + 1];
      } else if (firstIndex.has(key)) {
        [index[node], run[node]] = [firstIndex.get(key), 1];
      }
      if (run[node] > run[best]) best = node;
    }
    const found = [];
    for (let node = best; node > 0; node = parent[node]) found.push(functionKey(fn[node]));
    // The rest stays, so that the graph can tell that it falls short.
    return [...found.reverse(), ...path.slice(best > 0 ? index[best] + 1 : 0)];
  }

  /**
   * The weight of the stacks that have any of these functions anywhere.
   * @param {Uint8Array} isMatch a flag for each function
   * @param {Float64Array} total each node's weight
   */
  matched(isMatch, total) {
    const { fn, end } = this;
    let sum = 0;
    for (let node = 1; node < fn.length; node = isMatch[fn[node]] ? end[node] : node + 1) {
      if (isMatch[fn[node]]) sum += total[node];
    }
    return sum;
  }
}
