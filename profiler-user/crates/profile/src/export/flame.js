// Zoom and search. Names are only ever read and written as text.
"use strict";
const svg = document.querySelector("svg");
const [margin, character, padding] = ["margin", "character", "padding"].map(key => +svg.dataset[key]);
const inner = svg.viewBox.baseVal.width - 2 * margin;
const [statusLine, button] = [".status", ".search"].map(selector => svg.querySelector(selector));
const HINT = "Click a frame to zoom, and press Escape to go back.";
// Positions are rounded to a thousandth.
const SLACK = 0.01;

const graphs = [...svg.querySelectorAll(".graph")].map(graph => [...graph.children].map(group => {
  const [title, rect, text] = group.children;
  const [x, y, width] = ["x", "y", "width"].map(key => +rect.getAttribute(key));
  const [name, details] = title.textContent.split("\n");
  return { group, rect, text, name, details, x, y, width };
}));

function place(frame, x, width) {
  frame.rect.setAttribute("x", x);
  frame.rect.setAttribute("width", width);
  if (!frame.text) return;
  const room = Math.floor((width - 2 * padding) / character), letters = [...frame.name];
  const head = room < 12 ? room - 1 : Math.floor((room - 1) / 3);
  const tail = letters.slice(letters.length - (room - 1 - head));
  const cut = room < 3 ? "" : [...letters.slice(0, head), "…", ...tail].join("");
  frame.text.setAttribute("x", x + padding);
  frame.text.textContent = letters.length <= room ? frame.name : cut;
}

const covers = (outer, part) =>
  outer.x <= part.x + SLACK && part.x + part.width <= outer.x + outer.width + SLACK;

/** @typedef {(typeof graphs)[0][0]} Frame */

/**
 * @param {Frame[]} frames
 * @param {Frame | undefined} to a graph that lacks it shows nothing
 * @param {number} scale
 */
function zoomOne(frames, to, scale) {
  for (const frame of frames) {
    const isCaller = frame.y > to?.y;
    const isShown = to && (isCaller ? covers(frame, to) : covers(to, frame));
    frame.group.classList.toggle("caller", isCaller);
    frame.group.classList.toggle("hidden", !isShown);
    if (isShown && isCaller) place(frame, margin, inner);
    else if (isShown) place(frame, margin + (frame.x - to.x) * scale, frame.width * scale);
  }
}

/**
 * Zooms all graphs to one stack, and keeps them on one scale.
 * @param {Frame} chosen
 */
function zoom(chosen) {
  const { node } = chosen.group.dataset;
  const isIt = frame => (node ? frame.group.dataset.node === node : frame === chosen);
  const targets = graphs.map(frames => frames.find(isIt));
  const scale = inner / Math.max(...targets.map(to => to?.width ?? 0));
  graphs.forEach((frames, at) => zoomOne(frames, targets[at], scale));
}

function search(wanted) {
  const shares = graphs.filter(frames => frames.length).map(frames => {
    const isFound = frame => wanted !== "" && frame.name.toLowerCase().includes(wanted.toLowerCase());
    const found = frames.filter(frame => frame.group.classList.toggle("found", isFound(frame)));
    let sum = 0, end = 0;
    for (const { x, width } of found.sort((a, b) => a.x - b.x)) {
      sum += Math.max(0, x + width - Math.max(x, end));
      end = Math.max(end, x + width);
    }
    return (100 * sum / frames[0].width).toFixed(1) + "%";
  });
  button.textContent = wanted ? `Found in ${shares.join(" and ")}` : "Search (/)";
}

const ask = () => search(prompt("Part of a function's name") ?? "");

for (const frames of graphs) {
  for (const frame of frames) {
    frame.group.onclick = () => zoom(frame);
    frame.group.onmouseenter = () => statusLine.textContent = `${frame.name}: ${frame.details}`;
    frame.group.onmouseleave = () => statusLine.textContent = HINT;
  }
}
button.onclick = ask;
addEventListener("keydown", event => {
  if (event.key === "/") {
    event.preventDefault();
    ask();
  } else if (event.key === "Escape") {
    graphs.forEach(frames => zoomOne(frames, frames[0], 1));
    search("");
  }
});
statusLine.textContent = HINT;
search("");
