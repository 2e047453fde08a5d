// What never changes above the graphs: the heading, the notes and the findings.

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
