// The parts that never change: the heading, the findings and the report's tables.

function showHeading() {
  const { path, hostname, kernel, command_line: words } = data.origin;
  $("#file").textContent = path.split("/").at(-1);
  $("#file").title = path;
  document.title = [$("#file").textContent, "sgxprof"].filter(Boolean).join(" – ");
  const facts = [data.duration && time(data.duration), hostname, kernel && `Linux ${kernel}`];
  $("#origin").textContent = facts.filter(Boolean).join(" · ");
  const quoted = (word) => (/^[^\s"'$<>|&;]+$/.test(word) ? word : `'${word}'`);
  $("#command").textContent = $("#command").title = words.map(quoted).join(" ");
  $("#notes").append(
    ...paragraphs([...(data.filter ? [`Filter: ${data.filter}`] : []), ...data.notes]),
  );
  $("#findings").hidden = data.findings.length === 0;
  $("#findings ul").append(...data.findings.map((finding) => element("li", "", finding)));
}

function sectionTable({ columns, rows }) {
  const isUsed = columns.map((_, at) => rows.some((row) => row[at]));
  const line = (tag, cells) => {
    const all = cells.map((text, at) => element(tag, columns[at].kind, text));
    return element("tr", "", ...all.filter((_, at) => isUsed[at]));
  };
  const body = element("tbody");
  for (const row of rows) body.append(line("td", row));
  const head = element(
    "thead",
    "",
    line(
      "th",
      columns.map((column) => column.heading),
    ),
  );
  return element("div", "scroll", element("table", "", head, body));
}

function showSections() {
  if (data.sections.length === 0) return;
  $("#sections").append(
    element("p", "hint", "The tables below do not follow the range or the search."),
  );
  for (const section of data.sections) {
    const table = section.rows.length > 0 ? [sectionTable(section)] : [];
    const parts = [
      element("h2", "", section.title),
      ...table,
      ...paragraphs(section.notes, "note"),
    ];
    $("#sections").append(element("section", "card", ...parts));
  }
}
