// The table by layer, system call, file, image, process, thread, enclave or label. A row that is
// pressed narrows the whole page to itself.

/**
 * What lies below one system call. `data.belowSyscalls` has the report's own for the whole
 * recording, in which the samples divide the recorder's exact counts.
 * @typedef {object} Below
 * @property {string} name
 * @property {number} blocked
 * @property {number} count this and the next are of OCALLs
 * @property {number} nanos
 * @property {[string, number][]} kinds the count of each kind of OCALL
 */

/** @typedef {{heading: string, kind: "figure" | "extra", text: (row: Row) => string}} Column */

/**
 * Estimates from the selected samples what lies below each system call.
 * @param {Selection} selection
 * @param {Samples | undefined} ocalls
 * @param {Samples | undefined} waits
 * @returns {Below[]}
 */
function belowSyscalls(selection, ocalls, waits) {
  const all = new Map();
  for (const samples of [ocalls, waits].filter(Boolean)) {
    const { leaves, taken, weight } = samples.select({ ...selection, byCount: false });
    for (const leaf of taken) {
      const { syscall: name, row } = data.work[leaves.work[leaf]];
      if (row === null) continue;
      if (!all.has(name)) all.set(name, { name, blocked: 0, count: 0, nanos: 0, kinds: new Map() });
      const below = all.get(name);
      below[samples === waits ? "blocked" : "nanos"] += weight[leaf];
      if (samples === waits) continue;
      below.count += leaves.count[leaf];
      below.kinds.set(row, (below.kinds.get(row) ?? 0) + leaves.count[leaf]);
    }
  }
  return [...all.values()].map((below) => ({ ...below, kinds: [...below.kinds] }));
}

class BreakdownTable {
  static #SHOWN_KINDS = 3;

  #fold = new Fold("rows", FIRST_ROWS, $("#more-rows"));

  /**
   * @param {Dimension} dimension
   * @param {Samples} samples
   * @param {{rows: Below[], isExact: boolean} | undefined} below for the table by system call
   */
  show(dimension, samples, below) {
    const { unit, event } = samples;
    let [sums, whole] = [dimension.sums(samples), samples.whole];
    /** @type {Column[]} */
    let columns = dimension.key === "file" ? this.#fileColumns(dimension, samples) : [];
    if (below) {
      // A call that no sample has may still have an OCALL.
      const rowOf = (name) => dimension.rows.get(name) ?? named(name)[0];
      const byRow = new Map(below.rows.map((entry) => [rowOf(entry.name), entry]));
      const ofOcalls = ({ count, nanos }) => (unit === "count" ? count : nanos);
      if (event.name === "ocall")
        sums = new Map([...byRow].map(([row, it]) => [row, ofOcalls(it)]));
      for (const row of byRow.keys()) if (!sums.has(row)) sums.set(row, 0);
      whole = [...sums.values()].reduce((a, b) => a + b, 0);
      columns = this.#syscallColumns(byRow, below.isExact, samples);
    }
    const rows = [...sums.keys()].sort((a, b) => sums.get(b) - sums.get(a));
    columns.push({ heading: "place", kind: "extra", text: (row) => row.place ?? "" });
    columns = columns.filter((column) => rows.some(column.text));

    const of = (kind, cell) => columns.filter((column) => column.kind === kind).map(cell);
    const heading = ({ kind, heading }) => element("th", kind, heading);
    $("#breakdown thead tr").replaceChildren(
      ...["share", UNITS[unit].noun].map((text) => element("th", "figure", text)),
      ...of("figure", heading),
      element("th", "name", dimension.noun),
      ...of("extra", heading),
    );
    const line = (/** @type {Row} */ row) => {
      const cell = ({ kind, text }) => element("td", kind, text(row));
      const isChosen = row === dimension.chosen;
      const name = nameCell(row.name, row.place, () =>
        address.set({ [dimension.key]: isChosen ? null : row.key }),
      );
      const isKnown = dimension.rows.has(row.key);
      Object.assign(name.firstChild, { ariaPressed: String(isChosen), disabled: !isKnown });
      const figures = [...shareCells(sums.get(row), whole, unit), ...of("figure", cell)];
      return element("tr", "", ...figures, name, ...of("extra", cell));
    };
    $("#breakdown").style.setProperty("--figures", 2 + of("figure", heading).length);
    replaceRows($("#breakdown tbody"), rows.slice(0, this.#fold.rows).map(line));
    fillNames([...$("#breakdown").querySelectorAll(".name span")]);
    this.#fold.offer(rows.length);
    $("#listed").textContent = rows.length > 0 ? "Choose a row to narrow the page." : "No samples.";
  }

  /**
   * @param {Map<Row, Below>} byRow
   * @param {boolean} isExact
   * @param {Samples} samples
   * @returns {Column[]}
   */
  #syscallColumns(byRow, isExact, { event, unit }) {
    const figure = (heading, field, own, prefix, isRepeated) => ({
      heading,
      kind: /** @type {const} */ ("figure"),
      text: (row) => {
        const value = byRow.get(row)?.[field];
        return value > 0 && !isRepeated ? prefix + amount(value, own) : "";
      },
    });
    const kinds = (row) => {
      const names = (byRow.get(row)?.kinds ?? []).sort((a, b) => b[1] - a[1]).map(([name]) => name);
      const most = BreakdownTable.#SHOWN_KINDS;
      return [...names.slice(0, most), ...(names.length > most ? ["…"] : [])].join(", ");
    };
    const [about, isOcall] = [isExact ? "" : "~", event.name === "ocall"];
    return [
      figure("blocked", "blocked", "nanoseconds", "", event.name === "off-cpu"),
      figure("OCALLs", "count", "count", about, isOcall && unit === "count"),
      figure("in OCALLs", "nanos", "nanoseconds", about, isOcall && unit !== "count"),
      { heading: "which OCALLs", kind: "extra", text: kinds },
    ];
  }

  /**
   * @param {Dimension} dimension
   * @param {Samples} samples
   * @returns {Column[]}
   */
  #fileColumns(dimension, samples) {
    const parts = ["hashing", "encrypting", "moving"].map((heading) => {
      const sums = dimension.sums(samples, ({ file }) => file?.work === heading);
      const text = (row) => (sums.has(row) ? amount(sums.get(row), samples.unit) : "");
      return { heading, kind: /** @type {const} */ ("figure"), text };
    });
    // A stack of a trusted file can look like that of a plain one, so the first of these holds.
    const kinds = ["encrypted", "trusted", "plain"].map((kind) => ({
      kind,
      rows: dimension.sums(samples, ({ file }) => file?.kind === kind),
    }));
    const text = (row) => kinds.find(({ rows }) => rows.has(row))?.kind ?? "";
    return [...parts, { heading: "kind", kind: "extra", text }];
  }
}
