// The hot lines of one function, as `sgxprof report --lines` has them.

/** @typedef {{source: string | undefined, own: number, total: number, latestLeaf: number}} Line */

/**
 * A line's total has the stacks that pass through it, in which recursion counts once.
 * @param {Samples} samples
 * @param {Uint8Array} isIt a flag for each function
 * @returns {{lines: Line[], total: number}}
 */
function hotLines({ tree, leaves, detours, taken, weight }, isIt) {
  const { parent, fn, label } = tree;
  // For each node, this is the nearest one of the function on the way to the root.
  const nearest = new Int32Array(fn.length);
  for (let node = 1; node < fn.length; node++) {
    nearest[node] = isIt[fn[node]] ? node : nearest[parent[node]];
  }
  /** @type {Map<string | undefined, Line>} */
  const bySource = new Map();
  /** @type {Line[]} */
  const byFrame = new Array(frames.fn.length);
  const lineOf = (/** @type {number} */ frame) => {
    const source = frames.line[frame] > 0 ? sourceOf(frame) : undefined;
    if (!bySource.has(source)) bySource.set(source, { source, own: 0, total: 0, latestLeaf: -1 });
    return bySource.get(source);
  };
  let total = 0;
  for (const leaf of taken) {
    let [node, detour] = [nearest[leaves.node[leaf]], leaves.detour[leaf]];
    if (node > 0) total += weight[leaf];
    for (; node > 0; node = nearest[parent[node]]) {
      while (detours.node[detour] > node) detour = detours.before[detour];
      const frame = detours.node[detour] === node ? detours.frame[detour] : label[node];
      const line = (byFrame[frame] ??= lineOf(frame));
      if (node === leaves.end[leaf] || node === leaves.owner[leaf]) line.own += weight[leaf];
      if (line.latestLeaf !== leaf) line.total += weight[leaf];
      line.latestLeaf = leaf;
    }
  }
  return { lines: [...bySource.values()].sort((a, b) => b.total - a.total), total };
}

class LineTable {
  #fold = new Fold("lines", FIRST_ROWS, $("#more-lines"));

  /**
   * It appears if all matches of the search have one name.
   * @param {Samples} samples
   * @param {number[]} matches
   */
  show(samples, matches) {
    const name = functions[matches[0]]?.name;
    $("#lines").hidden = !name || matches.some((fn) => functions[fn].name !== name);
    if ($("#lines").hidden) return;
    const isIt = new Uint8Array(functions.length);
    for (const fn of matches) isIt[fn] = 1;
    const [{ lines, total }, { unit, whole }] = [hotLines(samples, isIt), samples];
    $("#lines .code").textContent = name;
    $("#lines .hint").textContent =
      `Its total is ${amount(total, unit)} (${percent(total, whole)}).`;
    const row = (/** @type {Line} */ line) => {
      const place = Object.assign(element("span"), { title: line.source ?? "(no line)" });
      const own = element("td", "figure hint", amount(line.own, unit));
      const name = element("td", "name", element("div", "code", place));
      return element("tr", "", ...shareCells(line.total, total, unit), own, name);
    };
    $("#lines tbody").replaceChildren(...lines.slice(0, this.#fold.rows).map(row));
    fillNames([...$("#lines").querySelectorAll(".name span")]);
    this.#fold.offer(lines.length);
    const isExpected = matches.some((fn) => functions[fn].isApplication || functions[fn].isMarker);
    $("#lines .note").hidden = isExpected || lines.some((line) => line.source);
  }
}
