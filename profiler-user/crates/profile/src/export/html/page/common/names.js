// Shortens long names so that what tells them apart remains.

/**
 * The outermost template arguments and parameters of a name, as the indices of their brackets.
 * @param {string[]} letters
 * @returns {[number, number][]}
 */
function argumentLists(letters) {
  /** @type {[number, number][]} */
  const lists = [];
  for (let at = 0, depth = 0, start = 0; at < letters.length; at++) {
    if ("<(".includes(letters[at])) {
      if (depth++ === 0) start = at;
    } else if (">)".includes(letters[at]) && depth > 0 && --depth === 0) {
      // Rust's `<Type as Trait>::method` begins with brackets that are no arguments.
      if (at - start > 2 && /[\w>]/.test(letters[start - 1] ?? "")) lists.push([start, at]);
    }
  }
  return lists;
}

/**
 * Gives up a name's longest arguments first, then its scope, and only then its own last part.
 * @param {string} name
 * @param {number} room the most letters
 */
function shortName(name, room) {
  const all = Array.from(name);
  let excess = all.length - room;
  if (excess <= 0) return name;
  if (room < 3) return "";
  for (const [start, end] of argumentLists(all).sort((a, b) => b[1] - b[0] - (a[1] - a[0]))) {
    if (excess <= 0) break;
    all.fill("", start + 1, end)[start + 1] = "…";
    excess -= end - start - 2;
  }
  const letters = all.filter(Boolean);
  if (excess <= 0) return letters.join("");
  const own = Array.from(letters.join("").split("::").at(-1));
  const [head, tail] = [room - own.length - 3, Math.floor(room / 2)];
  if (head > 0) return `${letters.slice(0, head).join("")}…::${own.join("")}`;
  if (own.length < room) return `…${own.join("")}`;
  if (own.length === room) return own.join("");
  if (room < 12) return `${own.slice(0, room - 1).join("")}…`;
  return `${own.slice(0, room - tail - 1).join("")}…${own.slice(-tail).join("")}`;
}

/**
 * Shows where each of several names first differs from its nearest neighbour.
 * @param {string[]} names
 * @param {number} room
 */
function aroundDifference(names, room) {
  const all = names.map((name) => Array.from(name));
  const edge = Math.floor(room / 4);
  return all.map((letters) => {
    const others = all.filter((other) => other !== letters);
    const shared = others.map((other) => letters.findIndex((letter, at) => letter !== other[at]));
    const start = Math.max(edge, Math.max(...shared) - Math.floor(edge / 2));
    const end = start + room - 2 * edge - 2;
    const rest = letters.length - end > edge ? ["…", ...letters.slice(-edge)] : letters.slice(end);
    const head = [...letters.slice(0, edge), start > edge ? "…" : ""];
    return [...head, ...letters.slice(start, end), ...rest].join("");
  });
}

/**
 * Shortens the names of a table. Different names never read the same: at worst they stay whole.
 * @param {string[]} names
 * @param {number} room
 * @returns {Map<string, string>} what is shown for each name
 */
function distinctNames(names, room) {
  const shown = new Map(names.map((name) => [name, shortName(name, room)]));
  for (const tellApart of [aroundDifference, (/** @type {string[]} */ same) => same]) {
    for (const same of Map.groupBy(shown.keys(), (name) => shown.get(name)).values()) {
      if (same.length > 1) tellApart(same, room).forEach((text, at) => shown.set(same[at], text));
    }
  }
  return shown;
}

/**
 * Writes names into their places in a table, which are empty so far and all of one width.
 * @param {HTMLElement[]} places each has the whole name as its title
 */
function fillNames(places) {
  if (places.length === 0) return;
  const range = new Range();
  places[0].textContent = "0".repeat(10);
  range.selectNodeContents(places[0]);
  const letters = Math.floor((10 * places[0].clientWidth) / range.getBoundingClientRect().width);
  const shown = distinctNames(
    places.map((place) => place.title),
    Math.max(letters - 1, 24),
  );
  for (const place of places) place.textContent = shown.get(place.title);
}

/**
 * A cell whose name can be pressed. `fillNames` writes the name.
 * @param {string} name
 * @param {string | undefined} colour
 * @param {() => void} pressed
 */
function nameCell(name, colour, pressed) {
  const place = Object.assign(element("span"), { title: name });
  const sample = colour ? [swatch(colour)] : [];
  return element("td", "name", button("code", [...sample, place], pressed));
}
