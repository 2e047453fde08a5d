// The tables that the program has written. They never change, but a long one begins folded.

/**
 * @typedef {object} Section
 * @property {string} title
 * @property {{heading: string, kind: "figure" | "text" | "extra"}[]} columns
 * @property {string[][]} rows
 * @property {string[]} notes
 */

class SectionCard {
  /** With more figures than this, a phone has no room for a name beside them. */
  static #FIGURES_BESIDE_NAME = 2;
  static #UNBROKEN_LETTERS = 30;

  #section;
  #used;
  #fold;
  #body = element("tbody");
  #fill = whenChanged();

  /**
   * @param {Section} section
   * @param {number} rows how many it shows at first
   */
  constructor(section, rows) {
    const { title, columns, notes } = (this.#section = section);
    this.#used = [...columns.keys()].filter((at) => section.rows.some((row) => row[at]));
    this.#fold = new Fold(`rows-${shortKey(title)}`, rows, element("button", "more"));
    const headings = columns.map((column) => column.heading);
    const table = element("table", "", element("thead", "", this.#row("th", headings)), this.#body);
    const figures = this.#used.filter((at) => columns[at].kind === "figure").length;
    table.classList.toggle("stacked", figures > SectionCard.#FIGURES_BESIDE_NAME);
    table.style.setProperty("--figures", figures);
    const shown = section.rows.length > 0 ? [element("div", "scroll", table), this.#fold.more] : [];
    const parts = [element("h2", "", title), ...shown, ...paragraphs(notes, "note")];
    this.element = element("section", "card", ...parts);
  }

  show() {
    const [{ rows }, fold] = [this.#section, this.#fold];
    this.#fill([fold.rows], () => {
      this.#body.replaceChildren(...rows.slice(0, fold.rows).map((row) => this.#row("td", row)));
      fold.offer(rows.length);
    });
  }

  /**
   * @param {"th" | "td"} tag
   * @param {string[]} texts
   */
  #row(tag, texts) {
    const { columns } = this.#section;
    const cell = (/** @type {number} */ at) => {
      const created = element(tag, columns[at].kind, texts[at]);
      created.classList.toggle("short", texts[at].length <= SectionCard.#UNBROKEN_LETTERS);
      created.dataset.heading = columns[at].heading;
      return created;
    };
    return element("tr", "", ...this.#used.map(cell));
  }
}

/**
 * @param {HTMLElement} holder
 * @param {Section[]} sections
 * @param {number} rows
 */
function addSections(holder, sections, rows) {
  const cards = sections.map((section) => new SectionCard(section, rows));
  holder.append(...cards.map((card) => card.element));
  return cards;
}
