// The timeline, stacked by the parts of the time, and its selected range.

class Timeline {
  static AXIS = 18;

  #canvas = $("#timeline");
  /** @type {Samples} */
  #samples;
  /** @type {{x: number, to: number, hasMoved: boolean} | undefined} */
  #drag;

  constructor() {
    const canvas = this.#canvas;
    canvas.hidden = !data.timeline;
    canvas.addEventListener("pointerdown", (event) => {
      if (event.button !== 0) return;
      canvas.setPointerCapture(event.pointerId);
      this.#drag = { x: event.offsetX, to: event.offsetX, hasMoved: false };
      hideTooltip();
    });
    const preview = oncePerFrame(() => this.#drag && address.preview(this.#times(this.#dragged())));
    canvas.addEventListener("pointermove", (event) => {
      const drag = this.#drag;
      if (!drag) return this.#point(event);
      drag.to = event.offsetX;
      drag.hasMoved ||= Math.abs(drag.to - drag.x) > (isTouch(event) ? 8 : 2);
      if (drag.hasMoved) preview();
    });
    let isTap = false;
    canvas.addEventListener("pointerup", (event) => {
      const isStill = this.#drag?.hasMoved === false;
      isTap = isStill && isTouch(event);
      if (isStill && !isTap) this.#select(null);
    });
    // A click comes after the graph has lost the focus, and with that its tooltip.
    canvas.addEventListener("click", (event) => isTap && this.#point(event));
    canvas.addEventListener("lostpointercapture", () => {
      if (this.#drag?.hasMoved) this.#select(this.#dragged());
      this.#drag = undefined;
    });
    canvas.addEventListener("pointerleave", (event) => isTouch(event) || hideTooltip());
    canvas.addEventListener("keydown", (event) => this.#key(event));
    $("#clear-range").addEventListener("click", () => this.#select(null));
  }

  /**
   * The first and the last slot of the times in the address, which are seconds as in `--time`.
   * @returns {[number, number] | null}
   */
  get range() {
    const ends = /^([\d.]+),([\d.]+)$/.exec(address.get("time") ?? "");
    if (!ends || !data.timeline) return null;
    const { start, slot } = data.timeline;
    const [from, to] = [ends[1], ends[2]].map((text) => (Number(text) * 1e9 - start) / slot);
    if (!(from < to && from < SLOTS && to > 0)) return null;
    const first = clamp(Math.round(from), 0, SLOTS - 1);
    return [first, clamp(Math.round(to) - 1, first, SLOTS - 1)];
  }

  /** @param {NodeSums} sums */
  show({ samples, count }) {
    this.#samples = samples;
    const { byPart, whole, unit } = samples;
    const share = (/** @type {string} */ part, /** @type {number} */ at) =>
      byPart[at] > 0
        ? element("li", "", swatch(part), `${part} ${percent(byPart[at], whole)}`)
        : [];
    $("#places").replaceChildren(...PARTS.flatMap(share));
    const hint = data.timeline ? "drag to select a range" : "the samples have no times";
    const range = this.range;
    $("#range").textContent =
      `${counted(count[0], "sample")} · ${range ? this.#words(range) : hint}`;
    $("#total").textContent = amount(whole, unit);
    $("#clear-range").hidden = !range;
    this.#draw();
  }

  #draw() {
    const { clientWidth: width, clientHeight: height } = this.#canvas;
    if (!this.#samples || width === 0) return;
    const [context, theme] = [blankContext(this.#canvas, width, height), readTheme()];
    const floor = height - Timeline.AXIS;
    const edge = (slot) => snapped((slot * width) / SLOTS);
    const bars = [];
    for (let slot = 0; slot < SLOTS; slot = bars.at(-1).last + 1) {
      const [first, last] = this.#barAt(slot);
      const parts = this.#byPart([first, last]).map(([place, sum]) => [
        place,
        sum / (last + 1 - first),
      ]);
      bars.push({ first, last, parts, sum: parts.reduce((sum, part) => sum + part[1], 0) });
    }
    const peak = Math.max(...bars.map((bar) => bar.sum));
    for (const { first, last, parts } of bars) {
      let y = floor;
      for (const [place, value] of parts) {
        const rise = (value / peak) * (floor - 2);
        context.fillStyle = theme(place);
        context.fillRect(edge(first), (y -= rise), edge(last + 1) - edge(first), rise);
      }
    }
    this.#drawAxis(context, theme, width, floor);
    if (!this.range) return;
    const [left, right] = [edge(this.range[0]), edge(this.range[1] + 1)];
    context.strokeStyle = theme("accent");
    context.strokeRect(left + 0.5, 0.5, right - left - 1, floor);
    Object.assign(context, { fillStyle: theme("card"), globalAlpha: 0.7 });
    context.fillRect(0, 0, left, floor);
    context.fillRect(right, 0, width - right, floor);
  }

  /**
   * A bar takes several slots if it would be too thin to see, or have too few samples to be steady.
   * @param {number} slot
   * @returns {[number, number]}
   */
  #barAt(slot) {
    const bySamples = Math.max(this.#samples.event.total.samples / 12, 80);
    const slots = Math.ceil(SLOTS / Math.min(bySamples, this.#canvas.clientWidth / 2));
    const first = slot - (slot % slots);
    return [first, Math.min(first + slots, SLOTS) - 1];
  }

  #drawAxis(context, theme, width, floor) {
    const { start, slot, slots } = data.timeline;
    const length = Math.max(1, slot * slots);
    const least = (length * 80) / width;
    const step = [1, 2, 5, 10]
      .map((factor) => factor * 10 ** Math.floor(Math.log10(least)))
      .find((candidate) => candidate >= least);
    context.font = `11px ${theme("sans")}`;
    context.fillStyle = theme("line");
    context.fillRect(0, floor, width, 1);
    context.fillStyle = theme("dim");
    for (let at = Math.ceil(start / step) * step; at < start + length; at += step) {
      const [x, label] = [snapped(((at - start) * width) / length), moment(at, step)];
      context.fillRect(x, floor, 1, 5);
      if (x + 4 + context.measureText(label).width < width)
        context.fillText(label, x + 4, floor + 11);
    }
  }

  #byPart([first, last]) {
    const sum = (values) => values.subarray(first, last + 1).reduce((a, b) => a + b, 0);
    return PARTS.map((place, index) => [place, sum(this.#samples.series[index])]).filter(
      (part) => part[1] > 0,
    );
  }

  #words([first, last]) {
    const { start, slot } = data.timeline;
    return `${moment(start + first * slot, slot)} to ${moment(start + (last + 1) * slot, slot)}`;
  }

  #slotAt(x) {
    return clamp(Math.floor((x * SLOTS) / this.#canvas.clientWidth), 0, SLOTS - 1);
  }

  #point({ offsetX, clientX, clientY }) {
    const range = this.#barAt(this.#slotAt(offsetX));
    const rows = this.#byPart(range).map(([place, sum]) => [
      place,
      amount(sum, this.#samples.unit),
    ]);
    showTooltip(
      clientX,
      clientY,
      this.#words(range),
      rows.length > 0 ? rows : [["samples", "none"]],
    );
  }

  /** @returns {[number, number]} */
  #dragged() {
    const { x, to } = this.#drag;
    return [this.#slotAt(Math.min(x, to)), this.#slotAt(Math.max(x, to))];
  }

  #key(event) {
    if (event.key === "Escape") return this.#select(null);
    const direction = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
    if (!direction || event.altKey) return;
    event.preventDefault();
    const [stride, end] = [Math.ceil(SLOTS / 20), SLOTS - 1];
    if (!this.range) return this.#select(direction > 0 ? [0, stride - 1] : [end + 1 - stride, end]);
    const [first, last] = this.range;
    const step = clamp(direction * stride, event.shiftKey ? first - last : -first, end - last);
    this.#select([event.shiftKey ? first : first + step, last + step], this);
  }

  /**
   * @param {[number, number] | null} range
   * @param {unknown} [gesture]
   */
  #select(range, gesture) {
    address.set(this.#times(range), gesture);
  }

  /** @param {[number, number] | null} range */
  #times(range) {
    const { start, slot } = data.timeline;
    const seconds = (/** @type {number} */ edge) => (start + edge * slot) / 1e9;
    return { time: range && `${seconds(range[0])},${seconds(range[1] + 1)}` };
  }
}
