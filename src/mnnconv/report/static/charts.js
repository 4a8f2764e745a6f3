// The charts: a bar for each layer from the input to the output, which also steers the graph, and two rankings.

function createProfile({ layers }, { onSelect }) {
  const chart = byId("profile").firstElementChild;
  const order = layers.map((_, position) => position).sort((a, b) => layers[a].row - layers[b].row);
  const frame = svg("rect", { class: "frame", height: 1 });
  const cursor = svg("line", { class: "cursor", y2: 1 });
  const bars = svg("g");
  const marks = order.flatMap((position, x) =>
    layers[position].mark ? svg("line", { class: "mark", x1: x + 0.5, x2: x + 0.5, y2: 0.07 }) : []);
  build(chart, { viewBox: `0 0 ${order.length} 1` }, [frame, bars, marks, cursor]);
  let cells = {};

  // The hottest layer within a few pixels, as a bar may be too thin to hit.
  function pointed(event) {
    const { left, width } = chart.getBoundingClientRect();
    const [first, last] = [-3, 3].map((dx) => Math.floor(((event.clientX + dx - left) / width) * order.length));
    const near = order.slice(Math.min(Math.max(first, 0), order.length - 1), Math.max(last, 0) + 1);
    const heat = (position) => cells[position]?.heat ?? -1;
    return near.reduce((best, position) => (heat(position) > heat(best) ? position : best));
  }

  chart.addEventListener("pointerdown", (event) => onSelect(pointed(event)));
  chart.addEventListener("pointerleave", () => fill(byId("pointed"), []));
  chart.addEventListener("pointermove", (event) => {
    const position = pointed(event);
    const { op, name } = layers[position];
    fill(byId("pointed"), [html("b", {}, cells[position]?.text), ` ${op} ${tail(name, 70)}`]);
    if (event.buttons === 1) onSelect(position);
  });

  return {
    paint(measure) {
      cells = measure.cells;
      fill(bars, order.map((position, x) => {
        const height = 0.9 * cells[position]?.heat;
        return height > 0 &&
          svg("rect", { class: "bar", x: x + 0.1, y: 1 - height, width: 0.8, height, "--heat": cells[position].heat });
      }));
    },
    select(position) {
      const x = order.indexOf(position) + 0.5;
      build(cursor, { x1: x, x2: x }, []);
    },
    showRows(first, last) {
      const above = (row) => order.filter((position) => layers[position].row < row).length;
      build(frame, { x: above(first), width: above(last) - above(first) }, []);
    },
  };
}

function createRankings({ onSelect }) {
  const bar = ({ label, text, share, heat, layer }) =>
    html(
      "button",
      { class: "rank", title: label, "--heat": heat, click: () => onSelect(layer) },
      html("span", { class: "label" }, tail(label, 36)),
      html("span", {}, text),
      html("span", { class: "muted" }, share),
    );

  return {
    paint({ title, additive, sign, top, ops }) {
      const extreme = sign < 0 ? "lowest" : "highest";
      fill(byId("top"), [html("h3", {}, `${title}: the ${extreme} layers`), top.map(bar)]);
      fill(byId("ops"), [html("h3", {}, `${title}: the ${additive ? "total" : extreme} for each op`), ops.map(bar)]);
    },
  };
}
