// What the samples can be divided by, and narrowed to: who ran, and what was being done.

/**
 * An entry of `data.sources`.
 * @typedef {object} Source
 * @property {string | null} host it is known if recordings of several machines were merged
 * @property {number} pid
 * @property {number} tid
 * @property {string} name
 * @property {string} process its name
 * @property {string | null} label
 * @property {{base: string, image: string | null}[]} enclaves
 */

/**
 * An entry of `data.work`.
 * @typedef {object} Work
 * @property {number} part an index into `PARTS`
 * @property {string} layer
 * @property {string} syscall
 * @property {[name: string, place: string]} image
 * @property {{name: string, kind: string | null, work: string | null} | null} file
 * @property {string | null} row its row in the event's table, unless the total leaves that out
 */

/** @typedef {{key: string, name: string, place?: string}} Row its key stands in the address */

class Dimension {
  /**
   * @param {string} key its value in the address
   * @param {string} noun
   * @param {"source" | "work"} column that of the leaves which decides their rows
   * @param {(entry: any) => Row[]} rowsOf
   */
  constructor(key, noun, column, rowsOf) {
    this.key = key;
    this.noun = noun;
    this.column = column;
    /** @type {Map<string, Row>} */
    this.rows = new Map();
    /** @type {Row[][]} The rows of each entry. Only of enclaves can there be several. */
    this.members = (column === "source" ? data.sources : data.work).map((entry) =>
      rowsOf(entry).map(
        (row) => this.rows.get(row.key) ?? this.rows.set(row.key, row).get(row.key),
      ),
    );
  }

  /** The row that the address narrows the page to, if this recording has it. */
  get chosen() {
    return this.rows.get(address.get(this.key));
  }

  /** Whether choosing a row can leave anything out. */
  get divides() {
    return this.rows.size > 1 || (this.rows.size > 0 && this.members.some((rows) => !rows.length));
  }

  /**
   * The weight of each row that has samples.
   * @param {Samples} samples
   * @param {(entry: any) => boolean} [isWanted] only the samples of these entries count
   */
  sums({ leaves, taken, weight }, isWanted = () => true) {
    const [byEntry, isUsed] = arrays(Float64Array, this.members.length, 2);
    const entries = this.column === "source" ? data.sources : data.work;
    const column = leaves[this.column];
    for (const leaf of taken) {
      byEntry[column[leaf]] += weight[leaf];
      isUsed[column[leaf]] = 1;
    }
    /** @type {Map<Row, number>} */
    const sums = new Map();
    this.members.forEach((rows, entry) => {
      if (!isUsed[entry] || !isWanted(entries[entry])) return;
      for (const row of rows) sums.set(row, (sums.get(row) ?? 0) + byEntry[entry]);
    });
    return sums;
  }
}

/** @type {(name: string) => Row[]} */
const named = (name) => [{ key: name, name }];

/** @type {(source: Source, key: string, name: string) => Row} */
const onHost = ({ host }, key, name) =>
  host === null ? { key, name } : { key: `${host}:${key}`, name: `${name} on ${host}` };

const DIMENSIONS = [
  new Dimension("layer", "layer", "work", (/** @type {Work} */ { layer }) => named(layer)),
  new Dimension("syscall", "system call", "work", (/** @type {Work} */ it) => named(it.syscall)),
  new Dimension("file", "file", "work", (/** @type {Work} */ { file }) =>
    file ? named(file.name) : [],
  ),
  new Dimension("image", "image", "work", (/** @type {Work} */ { image: [name, place] }) => [
    { key: `${place}:${name}`, name, place },
  ]),
  new Dimension("pid", "process", "source", (/** @type {Source} */ it) => [
    onHost(it, String(it.pid), `${it.process} ${it.pid}`),
  ]),
  new Dimension("tid", "thread", "source", (/** @type {Source} */ it) => [
    onHost(it, String(it.tid), `${it.name} ${it.tid}`),
  ]),
  new Dimension("enclave", "enclave", "source", (/** @type {Source} */ it) =>
    it.enclaves.map(({ base, image }) => {
      const where = image ? `${image} at ${base}` : base;
      return onHost(it, `${it.pid}:${base}`, `${where} in ${it.process} ${it.pid}`);
    }),
  ),
  new Dimension("label", "label", "source", (/** @type {Source} */ { label }) =>
    label === null ? [] : named(label),
  ),
];

/** The flags of a `Selection`, for the rows that the address has chosen. */
function chosenFlags() {
  const flags = { source: data.sources, work: data.work };
  for (const column of ["source", "work"])
    flags[column] = new Uint8Array(flags[column].length).fill(1);
  for (const { chosen, column, members } of DIMENSIONS) {
    if (chosen) members.forEach((rows, entry) => (flags[column][entry] &= +rows.includes(chosen)));
  }
  return { takesSource: flags.source, takesWork: flags.work };
}

/** A menu for each dimension. Those of the work appear only once a table has chosen a row. */
class FilterBar {
  /** A menu lists no more. The table of its dimension has all rows. */
  static #OPTIONS = 300;

  /** @type {Map<Dimension, HTMLSelectElement>} */
  #menus = new Map();

  constructor() {
    for (const dimension of DIMENSIONS) {
      const menu = Object.assign(element("select"), { id: `only-${dimension.key}` });
      menu.autocomplete = "off";
      menu.addEventListener("change", () =>
        address.set({ [dimension.key]: menu.selectedIndex > 0 ? menu.value : null }),
      );
      const rows = [...dimension.rows.values()].slice(0, FilterBar.#OPTIONS);
      rows.sort((a, b) => a.name.localeCompare(b.name, "en", { numeric: true }));
      menu.append(new Option("all"), ...rows.map((row) => new Option(row.name, row.key)));
      $("#menus").append(element("label", "", element("span", "hint", dimension.noun), menu));
      this.#menus.set(dimension, menu);
    }
    const none = Object.fromEntries(DIMENSIONS.map(({ key }) => [key, null]));
    $("#clear-filters").addEventListener("click", () => address.set(none));
  }

  show() {
    for (const [{ chosen, column, divides }, menu] of this.#menus) {
      const isIt = (option) => option.index > 0 && option.value === chosen?.key;
      const option = [...menu.options].find(isIt);
      if (chosen && !option) menu.append(new Option(chosen.name, chosen.key, false, true));
      else menu.selectedIndex = option?.index ?? 0;
      menu.classList.toggle("chosen", Boolean(chosen));
      menu.parentElement.hidden = !chosen && !(column === "source" && divides);
    }
    const asked = DIMENSIONS.filter(({ key }) => address.get(key) !== null);
    const absent = asked.filter(({ chosen }) => !chosen).map(({ noun }) => noun);
    $("#clear-filters").hidden = asked.length === 0;
    $("#ignored").textContent =
      absent.length > 0
        ? `Ignored, as not in this recording: the ${absent.join(" and the ")}.`
        : "";
  }
}
