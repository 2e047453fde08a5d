// The flame graph. Its canvas holds only the rows in view, so a stack may be of any depth.

class Flame {
  #view = $("#flame");
  #canvas = $("#flame canvas");
  #root;
  #zoomed;
  #layout;
  #isMatch;
  // The path of each zoom, so that they outlast a change of range.
  #zooms = [];
  // The item that the pointer or the keyboard is on.
  #cursor;

  constructor() {
    const [view, canvas] = [this.#view, this.#canvas];
    canvas.addEventListener("pointermove", (event) =>
      this.#point(this.#itemAt(event), event.clientX, event.clientY),
    );
    canvas.addEventListener("pointerleave", () => this.#point());
    canvas.addEventListener("click", (event) => this.#zoomTo(this.#itemAt(event)?.box));
    view.addEventListener("scroll", () => this.draw());
    view.addEventListener("wheel", () => this.#point(), { passive: true });
    view.addEventListener("blur", () => this.#point());
    view.addEventListener("keydown", (event) => this.#key(event));
    $("#back").addEventListener("click", () => this.#back());
    $("#reset").addEventListener("click", () => this.#zoomTo(this.#root));
  }

  show(root, keepsZoom) {
    this.#root = root;
    if (!keepsZoom) {
      this.#zooms = [];
      this.#view.scrollTop = 0;
    }
    this.arrange();
  }

  // `isMatch` has a flag for each function, or is null.
  highlight(isMatch) {
    this.#isMatch = isMatch;
    this.draw();
  }

  arrange() {
    if (!this.#root) return;
    this.#zoomed = this.#root.follow(this.#zooms.at(-1) ?? []);
    // What is too narrow must not depend on the scroll bar, since the scroll bar depends on it.
    this.#layout = new Layout(this.#zoomed, this.#view.clientWidth, 2 / this.#view.offsetWidth);
    this.#cursor = undefined;
    $("#back").disabled = this.#zooms.length === 0;
    $("#reset").disabled = !this.#zooms.at(-1)?.length;
    hideTooltip();
    this.draw();
  }

  draw() {
    const [view, layout] = [this.#view, this.#layout];
    if (!layout || view.clientWidth === 0) return;
    layout.extendTo((view.scrollTop + 2 * innerHeight) / ROW);
    const rows = layout.isWhole ? layout.rows.length : this.#root.samples.height;
    this.#canvas.style.height = `${Math.min(rows * ROW, parseFloat(getComputedStyle(view).maxHeight))}px`;
    view.firstElementChild.style.height = `${Math.max(rows, 4) * ROW}px`;
    // A scroll bar has come or gone.
    if (view.clientWidth !== layout.rows[0][0].width) return this.arrange();

    const [top, height, theme] = [view.scrollTop, this.#canvas.clientHeight, readTheme()];
    const context = blankContext(this.#canvas, view.clientWidth, height);
    if (this.#root.count === 0) {
      Object.assign(context, { fillStyle: theme.dim, font: `14px ${theme.sans}` });
      return context.fillText("No samples in this range.", 0, ROW / 2);
    }
    for (let depth = Math.floor(top / ROW); depth * ROW < top + height; depth++) {
      for (const item of layout.rows[depth] ?? []) {
        const y = snapped(depth * ROW - top);
        const isMatch = !item.narrow && this.#isMatch?.[item.box.fn];
        const strength = isMatch ? 1 : this.#isMatch ? 0.22 : depth < this.#zoomed.depth ? 0.45 : 1;
        paintBox(context, theme, item, y, strength);
        if (!isMatch && item !== this.#cursor) continue;
        context.globalAlpha = 1;
        context.strokeStyle = item === this.#cursor ? theme.text : theme.accent;
        context.strokeRect(snapped(item.x) + 0.5, y + 0.5, Math.max(item.width - 2, 1), ROW - 2);
      }
    }
  }

  #itemAt({ offsetX, offsetY }) {
    return this.#layout.at(offsetX, Math.floor((offsetY + this.#view.scrollTop) / ROW));
  }

  #point(item, x, y) {
    if (item) showTooltip(x, y, ...describe(item, this.#zoomed));
    else hideTooltip();
    if (item === this.#cursor) return;
    this.#cursor = item;
    this.#canvas.style.cursor = item ? "pointer" : "";
    this.draw();
  }

  #zoomTo(box) {
    const isThere = box === this.#zoomed && box.depth === (this.#zooms.at(-1)?.length ?? 0);
    if (!box || isThere) return;
    this.#zooms.push(box.path);
    this.arrange();
    this.#reveal(box.depth);
  }

  #back() {
    this.#zooms.pop();
    this.arrange();
    this.#reveal(this.#zoomed.depth);
  }

  #reveal(depth) {
    const view = this.#view;
    view.scrollTop = clamp(
      view.scrollTop,
      (depth + 3) * ROW - view.clientHeight,
      (depth - 1) * ROW,
    );
    this.draw();
  }

  #key(event) {
    if (event.ctrlKey || event.metaKey || event.altKey) return;
    let box = this.#cursor?.box ?? this.#zoomed;
    const row = this.#row(box.depth);
    const beside = (step) => row[row.findIndex((item) => item.box === box) + step]?.box ?? box;
    const page = Math.floor(this.#view.clientHeight / ROW);
    switch (event.key) {
      case "ArrowLeft":
        box = beside(-1);
        break;
      case "ArrowRight":
        box = beside(1);
        break;
      case "ArrowUp":
        box = box.parent ?? box;
        break;
      case "ArrowDown":
        box = this.#below(box, 1);
        break;
      case "PageUp":
        for (let n = 0; n < page; n++) box = box.parent ?? box;
        break;
      case "PageDown":
        box = this.#below(box, page);
        break;
      case "Home":
        box = this.#root;
        break;
      case "End":
        box = this.#below(box, Infinity);
        break;
      case "Enter":
      case " ":
        this.#zoomTo(box);
        break;
      case "Backspace":
        this.#back();
        box = this.#zoomed;
        break;
      case "Escape":
        this.#zoomTo(this.#root);
        return this.#point();
      default:
        return;
    }
    event.preventDefault();
    const item = this.#row(box.depth).find((other) => other.box === box);
    this.#reveal(box.depth);
    const y = () => this.#view.getBoundingClientRect().top + box.depth * ROW - this.#view.scrollTop;
    scrollBy(0, y() - clamp(y(), ROW, innerHeight - 2 * ROW));
    this.#point(
      item,
      this.#view.getBoundingClientRect().left + item.x + item.width / 2,
      y() + ROW / 2,
    );
  }

  #row(depth) {
    this.#layout.extendTo(depth);
    return (this.#layout.rows[depth] ?? []).filter((item) => !item.narrow);
  }

  // Goes down by the heaviest boxes.
  #below(box, steps) {
    for (; steps > 0; steps--) {
      const child = this.#row(box.depth + 1).find((item) => item.box.parent === box);
      if (!child) break;
      box = child.box;
    }
    return box;
  }
}
