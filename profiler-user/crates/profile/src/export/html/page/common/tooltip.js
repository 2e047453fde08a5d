// The box that tells what the pointer, a finger or the keyboard's cursor is on.

/** @typedef {[title: string, rows: [term: string, value: string | false | undefined][]]} Description */

const MARKERS = new Map([
  ["[enclave]", "time in an enclave whose frames cannot be read"],
  ["[unconfirmed]", "the thread may have run while it was read, so its frames were thrown away"],
  ["[jit]", "generated code that has no name"],
  ["[native]", "stacks without a frame of the application"],
  ["[cut]", "outer frames are missing here"],
  ["[eenter]", "the cost of entering the enclave"],
  ["[eexit]", "the cost of leaving the enclave"],
]);

// `rows` are pairs of a term and its value. Those without a value are left out.
function showTooltip(x, y, title, rows) {
  const tip = $("#tooltip");
  const terms = rows.filter(([, value]) => value);
  const list = terms.flatMap(([term, value]) => [
    element("dt", "", term),
    element("dd", "", value),
  ]);
  tip.replaceChildren(element("h3", "", title), element("dl", "", ...list));
  tip.hidden = false;
  const { offsetWidth: width, offsetHeight: height } = tip;
  tip.style.left = `${clamp(x + 14, 8, document.documentElement.clientWidth - width - 8)}px`;
  tip.style.top = `${y + height + 26 < innerHeight ? y + 18 : Math.max(8, y - height - 18)}px`;
}

function hideTooltip() {
  $("#tooltip").hidden = true;
}

/** @param {PageFunction} entry */
const markerMeaning = ({ name, isMarker }) =>
  isMarker && (MARKERS.get(name) ?? "stands for a fact, not for code");

/** @param {PointerEvent} event */
const isTouch = (event) => event.pointerType === "touch";

// A finger never leaves, so its tooltip stays until the next touch, or until the page scrolls.
addEventListener("pointerdown", (event) => isTouch(event) && hideTooltip(), { capture: true });
addEventListener("pointercancel", hideTooltip);
