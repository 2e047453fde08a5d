// The table of the functions in the selected range.

class FunctionTable {
  static FIRST_ROWS = 12;

  #rows = FunctionTable.FIRST_ROWS;
  #order = "own";
  #samples;
  #usage;
  #isMatch;
  #picked;

  // `picked` is given the name of a function that was clicked on.
  constructor(picked) {
    this.#picked = picked;
    for (const order of ["own", "total"]) {
      $(`#by-${order}`).addEventListener("click", () => {
        this.#order = order;
        this.#fill();
      });
    }
    $("#more").addEventListener("click", () => {
      this.#rows += 50;
      this.#fill();
    });
  }

  show(samples) {
    this.#samples = samples;
    this.#usage = samples.byFunction();
  }

  // Lists the matches, and returns their number. If `isMatch` is null, it lists all but inlined
  // functions, whose time is in those that hold them.
  filter(isMatch) {
    this.#isMatch = isMatch;
    return this.#fill();
  }

  #fill() {
    const { used, own, total } = this.#usage;
    const [first, second] = this.#order === "own" ? [own, total] : [total, own];
    const listed = used.filter((fn) => this.#isMatch?.[fn] ?? !functions[fn].isInlined);
    // Sorting numbers is far quicker than sorting by a comparison, so that finds the cut.
    const least = new Float64Array(listed.map((fn) => first[fn])).sort().at(-this.#rows) ?? 0;
    const top = listed.filter((fn) => first[fn] >= least);
    top.sort((a, b) => first[b] - first[a] || second[b] - second[a] || a - b).splice(this.#rows);
    $("#functions tbody").replaceChildren(...top.map((fn) => this.#row(fn)));
    for (const order of ["own", "total"]) {
      $(`#by-${order}`).parentNode.ariaSort = order === this.#order ? "descending" : null;
    }
    $("#listed").textContent =
      `${top.length} of ${grouped(listed.length)}${this.#isMatch ? " that match" : ""}`;
    $("#more").hidden = top.length === listed.length;
    return listed.length;
  }

  #row(fn) {
    const { name, place, image, isInlined, isApplication, colour } = functions[fn];
    const { unit, total } = this.#samples;
    const figures = [this.#usage.own[fn], this.#usage.total[fn]].flatMap((value) => {
      const share = element("td", "figure share", percent(value, total[0]));
      share.style.setProperty("--share", `${(100 * value) / (total[0] || 1)}%`);
      return [share, element("td", "figure hint", amount(value, unit))];
    });
    const button = element("button", "code", swatch(colour), name, isInlined ? " (inlined)" : "");
    button.title = name;
    button.addEventListener("click", () => this.#picked(name));
    const source = isApplication && sourceOf(this.#samples.hottestFrame(fn));
    const file = source ? source.split("/").at(-1) : image;
    const extras = [place, file].map((text) => element("td", "extra", text));
    if (source) extras[1].title = source;
    return element("tr", "", ...figures, element("td", "name", button), ...extras);
  }
}
