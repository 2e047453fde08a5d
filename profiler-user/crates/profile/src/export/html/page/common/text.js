// Figures as words, and words as elements. Nothing in the page is ever parsed as HTML.

const $ = (selector) => document.querySelector(selector);

function element(tag, className, ...children) {
  const created = document.createElement(tag);
  if (className) created.className = className;
  created.append(...children);
  return created;
}

const paragraphs = (texts, className) => texts.map((text) => element("p", className, text));
/** @param {string} colour the name of one in the palette, such as `guest kernel` */
const cssName = (colour) => colour.replace(" ", "-");
const swatch = (kind) => element("i", cssName(kind));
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

/** @param {number} bytes */
function memorySize(bytes) {
  const power = clamp(Math.floor(Math.log2(bytes) / 10), 1, 4);
  return `${Number((bytes / 1024 ** power).toFixed(1))} ${"KMGT"[power - 1]}iB`;
}

/** @typedef {"nanoseconds" | "count" | "bytes"} Unit */

/** What a figure of each unit is called, and how it is written. */
const UNITS = {
  nanoseconds: { noun: "time", text: time },
  count: { noun: "count", text: grouped },
  bytes: { noun: "memory", text: memorySize },
};

/** @type {(value: number, unit: Unit) => string} */
const amount = (value, unit) => UNITS[unit].text(value);

/**
 * @param {string} className
 * @param {(string | Node)[]} children
 * @param {() => void} pressed
 * @returns {HTMLButtonElement}
 */
function button(className, children, pressed) {
  const created = element("button", className, ...children);
  created.addEventListener("click", pressed);
  return created;
}

/**
 * The two cells of a figure: its share, with a bar, and its amount.
 * @param {number} value
 * @param {number} whole
 * @param {Unit} unit
 */
function shareCells(value, whole, unit) {
  const share = element("td", "figure share", percent(value, whole));
  share.style.setProperty("--share", `${(100 * value) / (whole || 1)}%`);
  return [share, element("td", "figure hint", amount(value, unit))];
}

/**
 * Gives a table new rows. If the focus was in the old ones, it stays in the table.
 * @param {HTMLElement} body
 * @param {HTMLElement[]} rows
 */
function replaceRows(body, rows) {
  const hadFocus = body.contains(document.activeElement);
  body.replaceChildren(...rows);
  if (hadFocus) body.querySelector("button")?.focus({ preventScroll: true });
}
