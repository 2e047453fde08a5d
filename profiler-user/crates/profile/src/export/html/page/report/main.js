// Shows the view that the address describes. Each part is redone only if what it depends on has changed.

const ESTIMATE = "Figures here are estimates from sampled stacks.";
const BUILDING = " The stacks also show the building of enclaves, which is no part of the total.";
/** What each event's weight is: as it was recorded, and as a count. */
const MEANINGS = new Map([
  ["cpu", ["CPU time", "Samples", "by the code that was running."]],
  ["ocall", ["Time in OCALLs", "OCALLs", `by their callers. ${ESTIMATE}`]],
  ["ecall", ["Time in ECALLs", "ECALLs", `by their callers. ${ESTIMATE}`]],
  ["aex", ["Asynchronous exits", "", `by the code that they interrupted. ${ESTIMATE}`]],
  ["epc", ["Time in enclave page faults", "Page faults", `by the code that faulted. ${ESTIMATE}`]],
  [
    "off-cpu",
    ["Time asleep or waiting for a CPU", "Waits", `by the code that waited. ${ESTIMATE}`],
  ],
  ["memory", ["Enclave memory", "Pages", `by the code that touched it first. ${ESTIMATE}`]],
]);

/** @param {PageEvent} event */
const hasStacks = (event) => !event.isUnmeasured && event.total.samples > 0;
const indexOfEvent = (/** @type {string} */ name) =>
  data.events.findIndex((it) => it.name === name);
const isInverted = () => address.get("inverted") === "1";
const zoomKey = (/** @type {boolean} */ inverted) => (inverted ? "inverted-zoom" : "zoom");

/**
 * @param {PageEvent} event
 * @returns {[string, (string | Node)[]]}
 */
function eventTab(event) {
  const total = (event.isEstimate ? "≈ " : "") + amount(event.headline, event.unit);
  const isKnown = hasStacks(event) || !(event.isEstimate || event.isTimer);
  const figure = event.isUnmeasured ? "not measured" : isKnown ? total : "no samples";
  return [event.name, [element("b", "", event.name), " ", element("span", "hint", figure)]];
}

/** @type {(value: string, words: string) => [string, string[]]} */
const option = (value, words) => [value, [words]];

const events = new Choice($("#events"), "event", data.events.map(eventTab), data.opening.event);
const weightOptions = [option("time", "time"), option("count", "count")];
const weights = new Choice($("#weights"), "weight", weightOptions, data.opening.weight);
const offered = DIMENSIONS.filter((it) => it.divides || it.key === data.opening.by);
const viewOptions = [
  option("function", "function"),
  ...offered.map((it) => option(it.key, it.noun)),
];
const views = new Choice($("#views"), "by", viewOptions, data.opening.by);
const [search, filters] = [new Search($("#flame")), new FilterBar()];
const zooms = new Zooms([false, true].map(zoomKey));
const flame = new Flame($("#flame"), {
  zoomTo: (box) => zooms.zoomTo(zoomKey(isInverted()), box),
  back: () => zooms.back(),
  reset: () => zooms.reset(),
  describe,
});
const timeline = new Timeline();
const [table, lines, breakdown] = [new FunctionTable(), new LineTable(), new BreakdownTable()];
const cards = addSections($("#sections"), data.sections, data.opening.rows);

const isNarrowed = () => timeline.range !== null || DIMENSIONS.some(({ chosen }) => chosen);

/** The chosen event's tree, and those from which OCALLs and waits below system calls are estimated. */
function neededTrees() {
  const isEstimated = views.show() === "syscall" && isNarrowed();
  const names = [events.show(), ...(isEstimated ? ["ocall", "off-cpu"] : [])];
  return names.map(indexOfEvent).filter((index) => index >= 0 && hasStacks(data.events[index]));
}

/** @param {PageEvent | undefined} event */
function showNothing(event) {
  const reason = data.filter ? "None passed the filter." : "The recording has none.";
  const idle = event?.idleNote;
  const [title, reasons] = event?.isUnmeasured
    ? [`${event.name} was not measured`, []]
    : [event ? `No samples of ${event.name}` : "No samples", [idle ?? reason]];
  const notes = paragraphs([...reasons, ...(event?.notMeasured ?? [])]);
  $("#no-stacks").replaceChildren(element("h2", "", title), ...notes);
}

/**
 * @param {PageEvent} event
 * @param {boolean} byCount
 */
function showMeaning(event, byCount) {
  const [own, count, rest] = MEANINGS.get(event.name) ?? [event.name, "Samples", "by their code."];
  const building = event.hasBuilding ? BUILDING : "";
  $("#meaning").textContent = `${byCount ? count : own}, ${rest}${building}`;
  $("#caveats").replaceChildren(
    ...paragraphs(event.notMeasured.map((why) => `Partly not measured: ${why}`)),
  );
  $("#idle").textContent = event.idleNote ?? "";
}

const [onSelection, onDirection, onMatches, onTable] = Array.from({ length: 4 }, whenChanged);
/**
 * What the latest selection has come to. It is replaced whenever that changes.
 * @type {{sums: NodeSums, byCount: boolean, below: {rows: Below[], isExact: boolean} | undefined}}
 */
let selected;
/** @type {SampleBox} */
let root;

/**
 * @param {Samples} samples
 * @param {Samples[]} trees
 * @param {string} by
 */
function select(samples, trees, by) {
  const { name, unit } = samples.event;
  const hasTwoWeights = name !== "aex";
  const byCount = weights.show() === "count" && hasTwoWeights;
  $("#weights").parentElement.hidden = !hasTwoWeights;
  $("#weights button").textContent = unit === "count" ? name : UNITS[unit].noun;
  const [range, chosen] = [timeline.range, DIMENSIONS.map((dimension) => dimension.chosen)];
  onSelection([samples, String(range), byCount, by === "syscall", ...chosen], () => {
    const selection = { range, byCount, ...chosenFlags() };
    const [ocalls, waits] = ["ocall", "off-cpu"].map((it) => trees[indexOfEvent(it)]);
    const estimate = () => ({ rows: belowSyscalls(selection, ocalls, waits), isExact: false });
    const below = by !== "syscall" ? undefined : isNarrowed() ? estimate() : data.belowSyscalls;
    selected = { sums: samples.select(selection).sum(), byCount, below };
    table.take(selected.sums);
    showMeaning(samples.event, byCount);
  });
}

/** @param {Uint8Array | null} isMatch */
function showFlame(isMatch) {
  const inverted = isInverted();
  const downwards = selected.sums.samples.tree.nearestPath(zooms.path(zoomKey(false)));
  const upwards = zooms.path(zoomKey(true));
  const [path, other] = inverted ? [upwards, downwards] : [downwards, upwards];
  onDirection([selected, inverted, String(other)], () => {
    root = (inverted ? CalleeBox : CallerBox).root(selected.sums, other);
  });
  const zoomed = root.follow(path);
  const isShort = zoomed.depth < path.length || (other.length > 0 && root.name === "all");
  $("#invert").ariaPressed = String(inverted);
  $("#direction").textContent = isShort
    ? "The zoomed frame has no samples here, so this shows more."
    : `${inverted ? "Callers" : "Callees"} are below. Choose a frame to zoom.`;
  zooms.show();
  flame.show(zoomed, zoomed.value, isMatch);
}

/**
 * @param {string} by
 * @param {Uint8Array | null} isMatch
 */
function showTables(by, isMatch) {
  const { sums, below } = selected;
  const { samples } = sums;
  onMatches([selected, isMatch], () => {
    const found = isMatch && table.listed(isMatch).length;
    const share = found && percent(samples.tree.matched(isMatch, sums.total), samples.whole);
    const words = found ? `${share} in ${counted(found, "function")}` : "no match";
    $("#matched").textContent = isMatch ? words : "";
  });
  const dimension = DIMENSIONS.find(({ key }) => key === by);
  $("#by-function").hidden = Boolean(dimension);
  $("#by-dimension").hidden = !dimension;
  const lengths = ["sort", "rows", "lines"].map((key) => address.get(key));
  onTable([selected, isMatch, by, $("#stacks").clientWidth, ...lengths], () => {
    if (dimension) {
      breakdown.show(dimension, samples, below);
      // Their figures are those of the whole recording, in its own weights.
      const isWhole = !isNarrowed() && !selected.byCount;
      const notes = isWhole ? (samples.event.notesByView[by] ?? []) : [];
      return $("#view-notes").replaceChildren(...paragraphs(notes, "note"));
    }
    table.show(isMatch);
    lines.show(samples, isMatch ? table.listed(isMatch) : []);
  });
}

/** @param {Samples[]} trees */
function show(trees) {
  const index = indexOfEvent(events.show());
  const [samples, by, isMatch] = [trees[index], views.show(), search.show()];
  for (const card of cards) card.show();
  $("#event").hidden = false;
  $("#stacks").hidden = !samples;
  $("#no-stacks").hidden = Boolean(samples);
  if (!samples) {
    hideTooltip();
    return showNothing(data.events[index]);
  }
  filters.show();
  select(samples, trees, by);
  timeline.show(selected.sums);
  showFlame(isMatch);
  showTables(by, isMatch);
}

$("#invert").addEventListener("click", () => address.set({ inverted: isInverted() ? null : 1 }));
listenToKeys(search, events, { i: () => $("#stacks").hidden || $("#invert").click() });
$("#colours").prepend(...legendItems(usedColours()));
$("#last-event").textContent = data.events.length;
$("#static").hidden = cards.length === 0;
showHeading();
start(neededTrees, (next, index) => new Samples(next, data.events[index]), show);
