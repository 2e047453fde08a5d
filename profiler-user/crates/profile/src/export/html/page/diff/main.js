// Shows the comparison that the address describes. Both graphs have one zoom, one scale and one search.

const ESTIMATE = " Their figures are estimates from sampled stacks.";
const SIDES = [$("#old"), $("#new")];

/** @type {(event: {name: string}) => [string, Node[]]} */
const eventTab = ({ name }) => [name, [element("b", "", name)]];
const events = new Choice($("#events"), "event", data.events.map(eventTab), data.events[0]?.name);
const colourings = new Choice(
  $("#colourings"),
  "colour",
  ["change", "place"].map((value) => [value, [value]]),
  "change",
);
const [search, zooms] = [new Search(SIDES[1]), new Zooms(["zoom"])];
/** @type {FlameOwner} */
const owner = {
  zoomTo: (box) => zooms.zoomTo("zoom", box),
  back: () => zooms.back(),
  reset: () => zooms.reset(),
  describe,
};
const flames = SIDES.map((view) => new Flame(view, owner));
const cards = [
  ...addSections($("#above"), data.above, data.rows),
  ...addSections($("#sections"), data.sections, data.rows),
];

const chosenEvent = () => data.events.findIndex(({ name }) => name === events.show());
const [onEvent, onMatches] = [whenChanged(), whenChanged()];
/** @type {ChangeBox[]} */
let roots;

function showLegend() {
  const changes = data.changes.map(({ colour, meaning }) =>
    element("li", "", swatch(colour), meaning),
  );
  const places = legendItems(usedColours());
  const [fills, strips] = isColouredByPlace() ? [places, changes.slice(1)] : [changes, places];
  $("#fills").replaceChildren(...fills);
  $("#strips").replaceChildren(element("li", "", "lower edge:"), ...strips);
}

/** @param {ChangeTree[]} trees */
function show(trees) {
  for (const card of cards) card.show();
  const [tree, event, isMatch] = [trees[chosenEvent()], data.events[chosenEvent()], search.show()];
  $("#event").hidden = !tree;
  if (!tree) return;
  onEvent([tree], () => {
    roots = SIDES.map((_, side) => new ChangeBox(tree, side, null, 0));
    $("#meaning").textContent = data.meaning + (event.isEstimate ? ESTIMATE : "");
    $("#caveats").replaceChildren(...paragraphs([...data.headlines, ...event.gaps]));
    SIDES.forEach((view, side) => {
      view.parentElement.querySelector(".hint").textContent = event.captions[side];
    });
  });
  onMatches([tree, isMatch], () => {
    const found = isMatch && tree.totals.map((total) => tree.matched(isMatch, total));
    const shares = () => found.map((value, side) => percent(value, tree.totals[side][0]));
    const words = found?.some(Boolean) ? shares().join(" → ") : "no match";
    $("#matched").textContent = isMatch ? words : "";
  });
  colourings.show();
  zooms.show();
  showLegend();
  const zoomed = roots.map((root) => root.follow(tree.nearestPath(zooms.path("zoom"))));
  const full = Math.max(...zoomed.map((box) => box.value));
  flames.forEach((flame, side) => flame.show(zoomed[side], full, isMatch));
}

// Only the graph that the user is at leads, since a shorter one cannot follow all the way.
SIDES.forEach((view, side) =>
  view.addEventListener("scroll", () => {
    if (view === leader) SIDES[1 - side].scrollTop = view.scrollTop;
  }),
);
/** @type {HTMLElement | undefined} */
let leader;
for (const view of SIDES) {
  for (const type of ["pointerenter", "keydown"])
    view.addEventListener(type, () => (leader = view));
}
listenToKeys(search, events, {
  c: () => address.set({ colour: isColouredByPlace() ? null : "place" }),
});
$("#last-event").textContent = data.events.length;
start(
  () => [chosenEvent()].filter((index) => index >= 0),
  (next, index) => new ChangeTree(next, data.events[index]),
  show,
);
