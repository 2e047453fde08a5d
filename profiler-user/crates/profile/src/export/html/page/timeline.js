// The timeline, stacked by the parts of the time, and its selected range.

class Timeline {
  static AXIS = 18;

  // The first and the last slot, or null.
  range = null;
  #canvas = $("#timeline");
  #slots = data.timeline?.slots ?? 1;
  #samples;
  #changed;
  #drag;

  constructor(changed) {
    this.#changed = changed;
    const canvas = this.#canvas;
    canvas.hidden = !data.timeline;
    canvas.addEventListener("pointerdown", (event) => {
      if (event.button !== 0) return;
      canvas.setPointerCapture(event.pointerId);
      this.#drag = { x: event.offsetX, hasMoved: false };
      hideTooltip();
    });
    canvas.addEventListener("pointermove", (event) =>
      this.#drag ? this.#dragTo(event.offsetX) : this.#point(event),
    );
    canvas.addEventListener(
      "pointerup",
      () => this.#drag?.hasMoved === false && this.#select(null),
    );
    canvas.addEventListener("lostpointercapture", () => (this.#drag = undefined));
    canvas.addEventListener("pointerleave", hideTooltip);
    canvas.addEventListener("keydown", (event) => this.#key(event));
    $("#clear-range").addEventListener("click", () => this.#select(null));
  }

  show(samples) {
    this.#samples = samples;
    const sums = this.#byPart(this.range ?? [0, this.#slots - 1]);
    const share = ([place, sum]) =>
      element(
        "li",
        "",
        swatch(place),
        `${place} ${percent(sum, samples.total[0])}`,
      );
    $("#places").replaceChildren(...sums.map(share));
    const hint = data.timeline ? "drag to select a range" : "the samples have no times";
    $("#range").textContent =
      `${counted(samples.count[0], "sample")} · ${this.range ? this.#words(this.range) : hint}`;
    $("#clear-range").hidden = !this.range;
    this.draw();
  }

  draw() {
    const { clientWidth: width, clientHeight: height } = this.#canvas;
    if (!this.#samples || width === 0) return;
    const [context, theme] = [blankContext(this.#canvas, width, height), readTheme()];
    const floor = height - Timeline.AXIS;
    const edge = (slot) => snapped((slot * width) / this.#slots);
    const bars = [];
    for (let slot = 0; slot < this.#slots; slot = bars.at(-1).last + 1) {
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
        context.fillStyle = theme[place];
        context.fillRect(edge(first), (y -= rise), edge(last + 1) - edge(first), rise);
      }
    }
    this.#drawAxis(context, theme, width, floor);
    if (!this.range) return;
    const [left, right] = [edge(this.range[0]), edge(this.range[1] + 1)];
    context.strokeStyle = theme.accent;
    context.strokeRect(left + 0.5, 0.5, right - left - 1, floor);
    Object.assign(context, { fillStyle: theme.card, globalAlpha: 0.7 });
    context.fillRect(0, 0, left, floor);
    context.fillRect(right, 0, width - right, floor);
  }

  // A bar takes several slots if it would be too thin to see, or have too few samples to be steady.
  #barAt(slot) {
    const bySamples = Math.max(this.#samples.recorded / 12, 80);
    const slots = Math.ceil(this.#slots / Math.min(bySamples, this.#canvas.clientWidth / 2));
    const first = slot - (slot % slots);
    return [first, Math.min(first + slots, this.#slots) - 1];
  }

  #drawAxis(context, theme, width, floor) {
    const { start, slot, slots } = data.timeline;
    const length = Math.max(1, slot * slots);
    const least = (length * 80) / width;
    const step = [1, 2, 5, 10]
      .map((factor) => factor * 10 ** Math.floor(Math.log10(least)))
      .find((candidate) => candidate >= least);
    context.font = `11px ${theme.sans}`;
    context.fillStyle = theme.line;
    context.fillRect(0, floor, width, 1);
    context.fillStyle = theme.dim;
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
    return clamp(Math.floor((x * this.#slots) / this.#canvas.clientWidth), 0, this.#slots - 1);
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

  #dragTo(x) {
    const drag = this.#drag;
    drag.hasMoved ||= Math.abs(x - drag.x) > 2;
    if (drag.hasMoved)
      this.#select([this.#slotAt(Math.min(x, drag.x)), this.#slotAt(Math.max(x, drag.x))]);
  }

  #key(event) {
    if (event.key === "Escape") return this.#select(null);
    const direction = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
    if (!direction || event.altKey) return;
    event.preventDefault();
    const [stride, end] = [Math.ceil(this.#slots / 20), this.#slots - 1];
    if (!this.range) return this.#select(direction > 0 ? [0, stride - 1] : [end + 1 - stride, end]);
    const [first, last] = this.range;
    const step = clamp(direction * stride, event.shiftKey ? first - last : -first, end - last);
    this.#select([event.shiftKey ? first : first + step, last + step]);
  }

  #select(range) {
    if (String(range) === String(this.range)) return;
    this.range = range;
    this.#changed();
  }
}
