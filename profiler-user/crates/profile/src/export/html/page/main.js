// Ties the views to the chosen event, range, direction and search.

const ESTIMATE = "Figures here are estimates from sampled stacks, each placed at its event's end.";
const BUILDING = " The stacks also show the building of enclaves, which is no part of the total.";
const MEANINGS = {
  cpu: "CPU time, by the code that was running.",
  ocall: `Time in OCALLs, by their callers. ${ESTIMATE}`,
  ecall: `Time in ECALLs, by their callers. ${ESTIMATE}`,
  aex: `Asynchronous exits, by the code that they interrupted. ${ESTIMATE}`,
  epc: `Time in enclave page faults, by the code that faulted. ${ESTIMATE}`,
  "off-cpu": `Time asleep or waiting for a CPU, by the code that waited. ${ESTIMATE}`,
};

const flame = new Flame();
const timeline = new Timeline(oncePerFrame(() => showRange(true)));
const table = new FunctionTable((name) => {
  $("#search").value = `"${name}"`;
  showMatches();
  $("#search").focus();
});
// By event, once it has been shown.
const unpacked = [];
let chosen;
let samples;
let isInverted = false;

function oncePerFrame(work) {
  let request;
  return () => {
    cancelAnimationFrame(request);
    request = requestAnimationFrame(work);
  };
}

const hasStacks = (event) => !event.isUnmeasured && event.total.samples > 0;

function eventTab(event, index) {
  const total = (event.isEstimate ? "≈ " : "") + amount(event.headline, event.unit);
  const isKnown = hasStacks(event) || !(event.isEstimate || event.name === "cpu");
  const figure = event.isUnmeasured ? "not measured" : isKnown ? total : "no samples";
  const tab = element(
    "button",
    "",
    element("b", "", event.name),
    " ",
    element("span", "hint", figure),
  );
  tab.setAttribute("role", "tab");
  tab.addEventListener("click", () => showEvent(index));
  tab.addEventListener("keydown", ({ key }) => {
    const step = { ArrowLeft: data.events.length - 1, ArrowRight: 1 }[key];
    if (step) pressTab((index + step) % data.events.length);
  });
  return tab;
}

function pressTab(index) {
  $("#events").children[index]?.focus();
  $("#events").children[index]?.click();
}

function showNothing(title, reasons) {
  $("#no-stacks").replaceChildren(element("h2", "", title), ...paragraphs(reasons));
}

async function showEvent(index) {
  const event = data.events[(chosen = index)];
  [...$("#events").children].forEach((tab, at) => {
    tab.setAttribute("aria-selected", at === index);
    tab.tabIndex = at === index ? 0 : -1;
  });
  $("main").ariaBusy = true;
  const read = async () => new Samples(readTree(await unpack(data.trees[index])), event);
  const ready = event && hasStacks(event) ? await (unpacked[index] ??= read()) : undefined;
  if (chosen !== index) return;
  samples = ready;
  $("#event").hidden = false;
  $("#stacks").hidden = !samples;
  $("#no-stacks").hidden = Boolean(samples);
  hideTooltip();
  if (samples) {
    $("#meaning").textContent = MEANINGS[event.name] + (event.hasBuilding ? BUILDING : "");
    $("#caveats").replaceChildren(
      ...paragraphs(event.notMeasured.map((why) => `Partly not measured: ${why}`)),
    );
    showRange(false);
  } else if (event?.isUnmeasured) {
    showNothing(`${event.name} was not measured`, event.notMeasured);
  } else {
    const reason = data.filter ? "None passed the filter." : "The recording has none.";
    showNothing(event ? `No samples of ${event.name}` : "No samples", [
      reason,
      ...(event?.notMeasured ?? []),
    ]);
  }
  $("main").ariaBusy = false;
}

function showRange(keepsZoom) {
  if (!samples) return;
  samples.select(timeline.range);
  timeline.show(samples);
  table.show(samples);
  showFlame(keepsZoom);
  showMatches();
}

function showFlame(keepsZoom) {
  $("#invert").ariaPressed = isInverted;
  $("#direction").textContent =
    `${isInverted ? "Callers" : "Callees"} are below. Click on a frame to zoom.`;
  flame.show(isInverted ? CalleeBox.root(samples) : new CallerBox(samples), keepsZoom);
}

// A query is a part of a name in any case, or a whole name in quotes.
function matchesOf(query) {
  const [whole, part] = [/^"(.+)"$/.exec(query)?.[1], query.toLowerCase()];
  const isMatch = (entry) =>
    whole ? entry.name === whole : (entry.lower ??= entry.name.toLowerCase()).includes(part);
  return Uint8Array.from(functions, (entry, fn) => fn > 0 && isMatch(entry));
}

function showMatches() {
  if (!samples) return;
  const query = $("#search").value.trim();
  const isMatch = query ? matchesOf(query) : null;
  flame.highlight(isMatch);
  const found = table.filter(isMatch);
  const share = () =>
    `${percent(samples.matched(isMatch), samples.total[0])} in ${counted(found, "function")}`;
  $("#matched").textContent = !isMatch ? "" : found > 0 ? share() : "no match";
}

function onKey(event) {
  if (event.ctrlKey || event.metaKey || event.altKey) return;
  if (event.target === $("#search")) {
    if (event.key === "Escape") $("#search").value = "";
    if (event.key !== "Escape" && event.key !== "Enter") return;
    $("#flame").focus();
    showMatches();
  } else if (event.key === "/") {
    $("#search").focus();
    $("#search").select();
  } else if (event.key === "i" && samples) {
    $("#invert").click();
  } else if (/^[1-9]$/.test(event.key)) {
    pressTab(event.key - 1);
  } else {
    return;
  }
  event.preventDefault();
}

function redraw() {
  timeline.draw();
  flame.draw();
}

$("#invert").addEventListener("click", () => {
  isInverted = !isInverted;
  showFlame(false);
});
$("#search").addEventListener("input", oncePerFrame(showMatches));
addEventListener("keydown", onKey);
addEventListener("resize", redraw);
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", redraw);

$("#application").hidden = !functions.some((entry) => entry.isApplication);
showHeading();
showSections();
$("#events").append(...data.events.map(eventTab));
await showEvent(
  Math.max(
    0,
    data.events.findIndex((event) => event.name === data.shown),
  ),
);
$("#loading").remove();
