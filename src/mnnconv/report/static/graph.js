// The graph. The browser scrolls it, and zooming changes the size of the picture.

const BOX_HEIGHT = 42;
const ROW_PITCH = 68;
const MARGIN = 90;
const STUB = 22;
const ZOOM = { step: 1.4, most: 3, legible: 0.6 };

function createGraph({ layers, graph, labels }, { onSelect, onMove }) {
  const viewport = byId("viewport");
  const picture = viewport.firstElementChild;
  const top = (row) => row * ROW_PITCH;
  const width = graph.width + 2 * MARGIN;
  const height = top(layers.reduce((last, layer) => Math.max(last, layer.row), 0)) + BOX_HEIGHT + MARGIN;
  const shapes = labels.find((label) => label.title === "Shape")?.texts ?? {};
  let zoom = 0; // until the first layer is revealed, so that the browser lays the picture out only once

  function curve(x0, y0, x1, y1) {
    const middle = (y0 + y1) / 2;
    return `C${x0},${middle} ${x1},${middle} ${x1},${y1}`;
  }

  function route({ source, target, lanes }) {
    let [x, y] = [layers[source].x, top(layers[source].row) + BOX_HEIGHT];
    let path = `M${x},${y}`;
    for (const lane of lanes ?? []) {
      path += `${curve(x, y, lane, y + ROW_PITCH - BOX_HEIGHT)}v${BOX_HEIGHT}`;
      [x, y] = [lane, y + ROW_PITCH];
    }
    return path + curve(x, y, layers[target].x, top(layers[target].row));
  }

  // An edge that is too long to route shows as a stub at each end, until one of its layers is selected.
  function stubs({ source, target }) {
    const [from, to] = [layers[source], layers[target]];
    const side = graph.boxWidth / 3;
    return `M${from.x - side},${top(from.row) + BOX_HEIGHT}v${STUB}M${to.x - side},${top(to.row)}v${-STUB}`;
  }

  function box(layer, position) {
    const left = layer.x - graph.boxWidth / 2;
    return svg(
      "g",
      {
        class: `box ${layer.mark ? "marked" : ""}`,
        transform: `translate(${left},${top(layer.row)})`,
        "data-layer": position,
      },
      svg("title", {}, layer.name),
      svg("rect", { width: graph.boxWidth, height: BOX_HEIGHT, rx: /^(In|Out)put$/.test(layer.op) ? 16 : 6 }),
      svg("text", { class: "op", x: 12, y: 18 }, layer.op),
      svg("text", { class: "value", x: graph.boxWidth - 12, y: 18 }),
      svg("text", { class: "name", x: 12, y: 33 }, tail(layer.name, 31)),
      svg("text", { class: "shape", x: graph.boxWidth / 2 + 8, y: BOX_HEIGHT + 12 }, shapes[position]),
      layer.mark && svg("text", { class: "mark", x: 2, y: -6 }, layer.mark),
    );
  }

  const boxes = layers.map(box);
  const highlight = only(boxes, "selected");
  const touching = svg("path", { class: "edges touching" });
  build(picture, { viewBox: `${-MARGIN} ${-MARGIN / 2} ${width} ${height}` }, [
    svg("g", { class: "edges" }, graph.edges.map((edge) =>
      svg("path", edge.lanes ? { d: route(edge) } : { d: stubs(edge), class: "far" }))),
    touching,
    boxes,
  ]);

  const fitting = () => Math.min(viewport.clientWidth / width, viewport.clientHeight / height, 1);

  function resize(level) {
    zoom = level;
    picture.setAttribute("width", Math.floor(width * zoom));
    picture.setAttribute("height", Math.floor(height * zoom));
    picture.classList.toggle("distant", zoom < ZOOM.legible / 2);
  }

  // The point of the picture at (x, y) in the viewport stays there.
  function zoomTo(level, x = viewport.clientWidth / 2, y = viewport.clientHeight / 2) {
    const [frame, before] = [viewport.getBoundingClientRect(), picture.getBoundingClientRect()];
    const held = [(frame.left + x - before.left) / zoom, (frame.top + y - before.top) / zoom];
    resize(Math.min(Math.max(level, fitting()), ZOOM.most));
    viewport.scrollTo(held[0] * zoom - x, held[1] * zoom - y);
    moved();
  }

  function moved() {
    const row = (y) => (y / zoom - MARGIN / 2) / ROW_PITCH;
    onMove(row(viewport.scrollTop - BOX_HEIGHT * zoom), row(viewport.scrollTop + viewport.clientHeight));
  }

  function reveal(position) {
    if (zoom < ZOOM.legible) resize(1);
    const { x, row } = layers[position];
    viewport.scrollTo(
      (x + MARGIN) * zoom - viewport.clientWidth / 2,
      (top(row) + (MARGIN + BOX_HEIGHT) / 2) * zoom - viewport.clientHeight / 2,
    );
    moved();
  }

  let dragged = 0;
  viewport.addEventListener("pointerdown", () => (dragged = 0));
  picture.addEventListener("click", (event) => {
    const clicked = event.target.closest(".box");
    if (clicked && dragged < 5) onSelect(Number(clicked.dataset.layer));
  });
  viewport.addEventListener("pointermove", (event) => {
    if (event.buttons !== 1 || event.pointerType !== "mouse") return;
    dragged += Math.hypot(event.movementX, event.movementY);
    viewport.scrollBy(-event.movementX, -event.movementY);
  });
  viewport.addEventListener("wheel", (event) => {
    if (!event.ctrlKey && !event.metaKey) return; // a pinch on a touchpad also sets ctrlKey
    event.preventDefault();
    const frame = viewport.getBoundingClientRect();
    const steps = Math.min(Math.max(-event.deltaY / 40, -1), 1);
    zoomTo(zoom * ZOOM.step ** steps, event.clientX - frame.left, event.clientY - frame.top);
  }, { passive: false });
  viewport.addEventListener("scroll", moved);
  byId("zoom-in").addEventListener("click", () => zoomTo(zoom * ZOOM.step));
  byId("zoom-out").addEventListener("click", () => zoomTo(zoom / ZOOM.step));
  byId("zoom-fit").addEventListener("click", () => zoomTo(0));

  return {
    reveal,
    paint({ cells }) {
      boxes.forEach((element, position) => {
        const cell = cells[position];
        element.classList.toggle("measured", Boolean(cell));
        element.classList.toggle("hot", cell?.heat > 0.62);
        element.style.setProperty("--heat", cell?.heat ?? 0);
        element.querySelector(".value").textContent = cell?.text ?? "";
      });
    },
    select(position) {
      highlight(position);
      const edges = graph.edges.filter((edge) => edge.source === position || edge.target === position);
      touching.setAttribute("d", edges.map(route).join(""));
    },
  };
}
