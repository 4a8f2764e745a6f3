// The table of layers, the facts of the selected one, and what the command printed.

// A column gives each layer a `text`, and a `key` to sort by; undefined keys go last in either direction.
function columnsOf({ layers, labels, measures }) {
  const words = (title, text) => ({ title, text, key: text, direction: 1 });
  return [
    { title: "#", text: (i) => String(i + 1), key: (i) => i, direction: 1, numeric: true },
    words("Name", (i) => layers[i].name),
    words("Op", (i) => layers[i].op),
    ...measures.map(({ title, cells, sign }) => ({
      title,
      text: (i) => cells[i]?.text,
      key: (i) => cells[i]?.value,
      heat: (i) => cells[i]?.heat,
      direction: -sign,
      numeric: true,
    })),
    ...labels.map(({ title, texts }) => words(title, (i) => texts[i])),
  ];
}

function createTable({ layers }, columns, { onSelect }) {
  const collator = new Intl.Collator("en", { numeric: true });
  const rows = layers.map((layer, position) =>
    html(
      "tr",
      { class: layer.mark ? "marked" : "", click: () => onSelect(position) },
      columns.map(({ text, heat, numeric }) =>
        html("td", { class: numeric ? "number" : "", "--heat": heat?.(position) ?? 0 }, text(position))),
    ));
  const texts = layers.map((layer, i) => [layer.mark, ...columns.map(({ text }) => text(i))].join("\n").toLowerCase());
  const headings = columns.map((column) =>
    html("th", { class: column.numeric ? "number" : "" }, html("button", { click: () => sort(column) }, column.title)));
  const body = html("tbody");
  let [sorted, direction] = [columns[0], 1];

  function compare(a, b) {
    const [x, y] = [sorted.key(a), sorted.key(b)];
    if (x === undefined || y === undefined) return (x === undefined) - (y === undefined);
    return direction * (sorted.numeric ? x - y : collator.compare(x, y));
  }

  function sort(column) {
    [sorted, direction] = [column, column === sorted ? -direction : column.direction];
    show();
  }

  function show() {
    const words = byId("filter").value.toLowerCase().split(/\s+/);
    const shown = [...rows.keys()].filter((i) => words.every((word) => texts[i].includes(word))).sort(compare);
    fill(body, shown.map((i) => rows[i]));
    fill(byId("count"), [shown.length < rows.length && `${shown.length} of `, String(rows.length)]);
    headings.forEach((heading, i) =>
      heading.setAttribute("aria-sort", columns[i] !== sorted ? "none" : direction > 0 ? "ascending" : "descending"));
  }

  fill(byId("layers"), [html("thead", {}, html("tr", {}, headings)), body]);
  byId("filter").addEventListener("input", show);
  show();
  return { select: only(rows, "selected") };
}

function createDetails({ layers, graph }, columns, { onSelect }) {
  const pair = (title, value) => [html("dt", {}, title), html("dd", {}, value)];
  const link = (i) => html("button", { class: "link", title: layers[i].name, click: () => onSelect(i) }, layers[i].op);

  function neighbours(title, position, near, far) {
    const found = graph.edges.filter((edge) => edge[near] === position).map((edge) => link(edge[far]));
    return found.length ? pair(title, found) : [];
  }

  return {
    select(position) {
      const { op, name, mark } = layers[position];
      const known = columns.slice(3).filter(({ text }) => text(position));
      fill(byId("details"), [
        html("h2", {}, op, mark && html("span", { class: "badge failed" }, mark)),
        html("p", { class: "name" }, name),
        html(
          "dl",
          {},
          known.flatMap(({ title, text }) => pair(title, text(position))),
          neighbours("Reads", position, "target", "source"),
          neighbours("Feeds", position, "source", "target"),
        ),
      ]);
    },
  };
}

function printedBlock([headings, rows]) {
  const span = (cell) => (typeof cell === "string" ? cell : html("span", { class: cell[1] }, cell[0]));
  if (!headings) return html("p", {}, rows[0].map(span));
  const aligned = (i) => ({ class: headings[i]?.startsWith(">") ? "number" : "" });
  const head = html("tr", {}, headings.map((heading, i) => html("th", aligned(i), heading.replace(/^>/, ""))));
  const body = rows.map((row) => html("tr", {}, row.map((cell, i) => html("td", aligned(i), span(cell)))));
  return html("div", { class: "scroller" }, html("table", {}, html("thead", {}, head), html("tbody", {}, body)));
}
