// The page's state is one measure and one selected layer, which every view follows.

function showHeader({ version, command, model, passed, figures, findings }) {
  document.title = visible(`${model} · mnnconv ${command}`);
  fill(byId("origin"), [html("b", {}, `mnnconv ${command}`), ` version ${version}`]);
  fill(byId("model"), [model]);
  const verdict = passed ? "passed" : "failed";
  if (passed !== null) build(byId("verdict"), { class: `badge ${verdict}` }, [verdict]);
  fill(byId("figures"), figures.map(([name, text]) => html("div", {}, html("dt", {}, name), html("dd", {}, text))));
  fill(byId("findings"), findings.map((text) => html("li", {}, text)));
}

function showLayers(content) {
  const { layers, measures } = content;
  const columns = columnsOf(content);
  const select = (position) => views.forEach((view) => view?.select?.(position));
  const steering = {
    onSelect(position) {
      select(position);
      graph?.reveal(position);
    },
  };
  const profile = createProfile(content, steering);
  byId("graph").hidden = !content.graph.edges.length;
  const graph = byId("graph").hidden ? null : createGraph(content, { onSelect: select, onMove: profile.showRows });
  const table = createTable(content, columns, {
    onSelect(position) {
      steering.onSelect(position);
      byId("explorer").scrollIntoView({ block: "nearest", behavior: "smooth" });
    },
  });
  const views = [graph, profile, table, createRankings(steering), createDetails(content, columns, steering)];

  const tabs = measures.map((measure) => html("button", { click: () => paint(measure) }, measure.title));
  function paint(measure) {
    views.forEach((view) => view?.paint?.(measure));
    tabs.forEach((tab, i) => tab.setAttribute("aria-pressed", measures[i] === measure));
    const [ramp, blank] = ["ramp", "blank"].map((name) => html("span", { class: name }));
    fill(byId("legend"), [measure.ends[0], ramp, measure.ends[1], blank, "none of its own"]);
  }
  fill(byId("measures"), tabs);
  if (measures.length) paint(measures[0]);

  const marked = layers.findIndex((layer) => layer.mark);
  steering.onSelect(marked < 0 ? (measures[0]?.top[0].layer ?? 0) : marked);
}

const content = JSON.parse(byId("content").textContent);
showHeader(content);
fill(byId("printed"), content.printed.map(printedBlock));
showLayers(content);
