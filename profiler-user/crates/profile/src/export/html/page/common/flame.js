// A flame graph. Its canvas holds only the rows in view, so a stack may be of any depth.

/**
 * What a page does for its graph. It answers each change of the zoom with `Flame.show`.
 * @typedef {object} FlameOwner
 * @property {(box: Box) => void} zoomTo
 * @property {() => void} back
 * @property {() => void} reset
 * @property {(item: Item, zoomed: Box) => Description} describe
 */

class Flame {
  #view;
  #canvas;
  #owner;
  /** @type {Box} */
  #zoomed;
  #full = 0;
  /** @type {Layout} */
  #layout;
  /** @type {Uint8Array | null} */
  #isMatch = null;
  /** @type {Item | undefined} The item that the pointer or the keyboard is on. */
  #cursor;

  /**
   * @param {HTMLElement} view
   * @param {FlameOwner} owner
   */
  constructor(view, owner) {
    const canvas = view.querySelector("canvas");
    [this.#view, this.#canvas, this.#owner] = [view, canvas, owner];
    let byFinger = false;
    canvas.addEventListener("pointerdown", (event) => (byFinger = isTouch(event)));
    canvas.addEventListener("pointermove", (event) => {
      if (!isTouch(event)) this.#point(this.#itemAt(event), event.clientX, event.clientY);
    });
    canvas.addEventListener("pointerleave", (event) => isTouch(event) || this.#point());
    canvas.addEventListener("click", (event) => {
      const item = this.#itemAt(event);
      if (byFinger && item !== this.#cursor) {
        this.#point(item, event.clientX, event.clientY, "again to zoom");
      } else if (item) {
        owner.zoomTo(item.box);
      }
    });
    view.addEventListener("scroll", () => this.#draw());
    view.addEventListener("wheel", () => this.#point(), { passive: true });
    view.addEventListener("blur", () => this.#cursor && this.#point());
    view.addEventListener("keydown", (event) => this.#key(event));
  }

  /**
   * @param {Box} zoomed
   * @param {number} full the value that fills the width
   * @param {Uint8Array | null} isMatch a flag for each function
   */
  show(zoomed, full, isMatch) {
    const before = this.#zoomed;
    [this.#zoomed, this.#full, this.#isMatch] = [zoomed, full, isMatch];
    if (zoomed === before) return this.#draw();
    this.#arrange();
    if (String(zoomed.path) !== String(before?.path)) this.#reveal(zoomed.depth, 8);
  }

  #arrange() {
    const { clientWidth, offsetWidth } = this.#view;
    // What is too narrow must not depend on the scroll bar, since the scroll bar depends on it.
    this.#layout = new Layout(this.#zoomed, this.#full, clientWidth, 2 / offsetWidth);
    this.#cursor = undefined;
    hideTooltip();
    this.#draw();
  }

  #draw() {
    const [view, layout] = [this.#view, this.#layout];
    if (!layout || view.clientWidth === 0) return;
    layout.extendTo((view.scrollTop + 2 * innerHeight) / ROW);
    const rows = layout.isWhole ? layout.rows.length : this.#zoomed.tree.height;
    this.#canvas.style.height = `${Math.min(rows * ROW, parseFloat(getComputedStyle(view).maxHeight))}px`;
    this.#canvas.parentElement.style.height = `${Math.max(rows, 4) * ROW}px`;
    // The window has changed, or a scroll bar has come or gone.
    if (view.clientWidth !== layout.width) return this.#arrange();

    const [top, height, theme] = [view.scrollTop, this.#canvas.clientHeight, readTheme()];
    const context = blankContext(this.#canvas, view.clientWidth, height);
    if (this.#zoomed.value === 0) {
      Object.assign(context, { fillStyle: theme("dim"), font: `14px ${theme("sans")}` });
      context.fillText("No samples here.", 0, (this.#zoomed.depth + 0.5) * ROW - top);
      if (this.#full === 0) return;
    }
    for (let depth = Math.floor(top / ROW); depth * ROW < top + height; depth++) {
      for (const item of layout.rows[depth] ?? []) {
        const y = snapped(depth * ROW - top);
        const isMatch = !item.narrow && this.#isMatch?.[item.box.fn];
        const strength = isMatch ? 1 : this.#isMatch ? 0.22 : depth < this.#zoomed.depth ? 0.45 : 1;
        paintBox(context, theme, item, y, strength);
        if (!isMatch && item !== this.#cursor) continue;
        context.globalAlpha = 1;
        context.strokeStyle = theme(item === this.#cursor ? "text" : "accent");
        context.strokeRect(snapped(item.x) + 0.5, y + 0.5, Math.max(item.width - 2, 1), ROW - 2);
      }
    }
  }

  /** @param {MouseEvent} event */
  #itemAt({ offsetX, offsetY }) {
    return this.#layout.at(offsetX, Math.floor((offsetY + this.#view.scrollTop) / ROW));
  }

  /**
   * @param {Item} [item]
   * @param {number} [x]
   * @param {number} [y]
   * @param {string} [tap] what a tap does
   */
  #point(item, x, y, tap) {
    if (item) {
      const [title, rows] = this.#owner.describe(item, this.#zoomed);
      showTooltip(x, y, title, [...rows, ["tap", tap]]);
    } else {
      hideTooltip();
    }
    if (item === this.#cursor) return;
    this.#cursor = item;
    this.#canvas.style.cursor = item ? "pointer" : "";
    this.#draw();
  }

  /**
   * Scrolls no further than it takes to see a row.
   * @param {number} depth
   * @param {number} below how many rows below it are to be seen too
   */
  #reveal(depth, below) {
    const view = this.#view;
    const least = (depth + 1 + below) * ROW - view.clientHeight;
    view.scrollTop = Math.min(Math.max(view.scrollTop, least), (depth - 1) * ROW);
    this.#draw();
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
        while (box.parent) box = box.parent;
        break;
      case "End":
        box = this.#below(box, Infinity);
        break;
      case "Enter":
      case " ":
        this.#owner.zoomTo(box);
        break;
      case "Backspace":
        this.#owner.back();
        box = this.#zoomed;
        break;
      case "Escape":
        this.#owner.reset();
        return this.#point();
      default:
        return;
    }
    event.preventDefault();
    const item = this.#row(box.depth).find((other) => other.box === box);
    if (!item) return this.#point();
    this.#reveal(box.depth, 2);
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
