// The box that tells what the pointer, or the keyboard's cursor, is on.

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
  tip.style.left = `${clamp(x + 14, 8, document.body.parentNode.clientWidth - width - 8)}px`;
  tip.style.top = `${y + height + 26 < innerHeight ? y + 18 : Math.max(8, y - height - 18)}px`;
}

function hideTooltip() {
  $("#tooltip").hidden = true;
}

// The title and the rows for an item of a layout.
function describe(item, zoomed) {
  const { box } = item;
  const { unit, total } = box.samples;
  const value = item.narrow ? item.value : box.value;
  const isInZoom = zoomed.parent && (item.narrow || box.depth > zoomed.depth);
  const figures = [
    [unit === "count" ? "count" : "time", amount(value, unit)],
    [
      "share",
      percent(value, total[0]) + (isInZoom ? `, ${percent(value, zoomed.value)} of the zoom` : ""),
    ],
  ];
  if (item.narrow) return [`${counted(item.narrow, "frame")} too narrow to draw`, figures];
  const { name, place, image, isMarker, isInlined } = functions[box.fn];
  const rows = [
    ...figures,
    ["self", box.own > 0 && `${amount(box.own, unit)}, ${percent(box.own, total[0])}`],
    ["samples", grouped(box.count)],
    ["place", box.parent && place + (isInlined ? ", inlined" : "")],
    ["marker", isMarker && (MARKERS.get(name) ?? "stands for a fact, not for code")],
    ["image", image],
    ["source", sourceOf(box.frame)],
  ];
  return [name, rows];
}
