// Figures as words, and words as elements. Nothing in the page is ever parsed as HTML.

const $ = (selector) => document.querySelector(selector);

function element(tag, className, ...children) {
  const created = document.createElement(tag);
  if (className) created.className = className;
  created.append(...children);
  return created;
}

const paragraphs = (texts, className) => texts.map((text) => element("p", className, text));
const swatch = (kind) => element("i", kind);
const clamp = (number, least, most) => Math.max(least, Math.min(most, number));
const grouped = (number) => Math.round(number).toLocaleString("en-US");
const counted = (count, noun) => `${grouped(count)} ${noun}${count === 1 ? "" : "s"}`;

function time(nanos) {
  if (nanos < 1000) return `${Math.round(nanos)} ns`;
  if (nanos < 999_950) return `${(nanos / 1e3).toFixed(1)} µs`;
  if (nanos < 999_950_000) return `${(nanos / 1e6).toFixed(1)} ms`;
  return `${(nanos / 1e9).toFixed(2)} s`;
}

// A point in time, with the digits that tell it from one that is `step` later.
function moment(nanos, step) {
  return `${(nanos / 1e9).toFixed(clamp(Math.ceil(9 - Math.log10(step)), 0, 9))} s`;
}

function percent(part, whole) {
  const share = whole > 0 ? (100 * part) / whole : 0;
  return share > 0 && share < 0.05 ? "<0.1%" : `${share.toFixed(1)}%`;
}

const amount = (value, unit) => (unit === "count" ? grouped(value) : time(value));
