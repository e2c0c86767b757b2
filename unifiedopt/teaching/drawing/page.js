// The controls, the legend, the cards and the ranking. Labels enter the page as text nodes only.

const byId = (id) => document.getElementById(id);
const PLAY_SECONDS = 10;
const GLYPHS = {
  circle: "●", square: "■", "triangle-up": "▲", diamond: "◆",
  "triangle-down": "▼", pentagon: "⬟", star: "★", hexagon: "⬢",
};
const PLOT_CONFIG = {
  responsive: true,
  displaylogo: false,
  modeBarButtons: [["toImage", "zoom2d", "pan2d", "resetScale2d"]],
};
const finalFrame = data.steps.length - 1;
const hidden = new Set();
const hasLeft = data.tracked.length > 0;
const hasSweep = data.entries.some((entry) => entry.sweep.rates.length > 1);
let playing = null;
let drawing = false;
const stale = { runs: false, frame: false };

function element(tag, ...children) {
  const node = document.createElement(tag);
  node.append(...children);
  return node;
}

function swatch(entry) {
  const node = element("span", GLYPHS[entry.style.marker] + { solid: "", dash: " ╌", dot: " ┈" }[entry.style.dash]);
  node.className = "swatch";
  node.style.color = entry.style.colour;
  return node;
}

function number(value) {
  if (value === null) return "overflow";
  const plain = value === 0 || (Math.abs(value) >= 1e-3 && Math.abs(value) < 1e5);
  return plain ? String(Number(value.toPrecision(4))) : value.toExponential(2);
}

const runOf = (entry) => (byId("own-rates").checked ? entry.chosen : entry.runs[byId("rate").valueAsNumber]);
const shownRuns = () => data.entries.filter((e) => !hidden.has(e)).map((entry) => ({ entry, run: runOf(entry) }));

// At another rate the losses can leave the range of the ranked runs.
function curveRange() {
  if (byId("own-rates").checked) return data.curveRange;
  return [Math.min(data.curveRange[0], data.sweepRange[0]), Math.max(data.curveRange[1], data.sweepRange[1])];
}

function stateRows(run, frame) {
  if (hasDiverged(run, frame)) return [["rate", run.rate], ["diverged", `at step ${run.divergedAt}`]];
  const ofAll = data.seeds > 1 ? ", mean" : "";
  const rows = [["rate", run.rate], [data.lossLabel + ofAll, number(run.loss.mean[frame])]];
  if (run.tracked) rows.push([data.tracked[0] + ofAll, number(run.tracked.mean[frame])]);
  if (run.paths) rows.push(["x, y", run.paths[0].map((values) => number(values[frame])).join(", ")]);
  for (const [name, values] of Object.entries(run.state)) {
    rows.push([name, values[frame] ? values[frame].map(number).join(", ") : "not set yet"]);
  }
  return rows;
}

// For a new frame it is quicker to move the lines than to lay out the plot again, but that erases contours.
function put(id, panel, anew) {
  const movable = panel.data.length > 0 && panel.data.every((trace) => trace.type !== "contour");
  if (anew || !movable) return Plotly.react(id, { ...panel, config: PLOT_CONFIG });
  return Plotly.animate(id, { data: panel.data }, { transition: { duration: 0 }, frame: { duration: 0, redraw: false } });
}

// One drawing at a time, of the newest choice, so that a fast drag leaves no queue behind.
async function draw() {
  if (drawing) return;
  drawing = true;
  byId("plots").setAttribute("aria-busy", true);
  while (stale.frame) {
    const [shown, frame, anew] = [shownRuns(), byId("step").valueAsNumber, stale.runs];
    stale.runs = stale.frame = false;
    const panels = { curves: curvesPanel(shown, frame, curveRange()) };
    if (hasLeft) panels.left = leftPanel(shown, frame);
    if (hasSweep && anew) panels.sweep = sweepPanel(shown);
    await Promise.all(Object.entries(panels).map(([id, panel]) => put(id, panel, anew)));
  }
  byId("plots").setAttribute("aria-busy", false);
  drawing = false;
}

function showFrame() {
  const frame = byId("step").valueAsNumber;
  byId("step-shown").value = data.steps[frame];
  data.entries.forEach((entry, index) => {
    const rows = stateRows(runOf(entry), frame);
    const table = byId("cards").children[index].querySelector("table");
    table.replaceChildren(...rows.map(([name, value]) => element("tr", element("th", name), element("td", value))));
  });
  stale.frame = true;
  draw();
}

function showRuns() {
  byId("rate-control").classList.toggle("idle", byId("own-rates").checked);
  byId("rate-shown").value = data.rates[byId("rate").valueAsNumber] ?? "";
  data.entries.forEach((entry, index) => {
    const run = runOf(entry);
    const fate = run.divergedAt === null ? "" : `: diverged at step ${run.divergedAt}`;
    const button = byId("legend").children[index];
    button.replaceChildren(swatch(entry), `${entry.label}, rate ${run.rate}${fate}`);
    button.setAttribute("aria-pressed", !hidden.has(entry));
  });
  stale.runs = true;
  showFrame();
}

function pause() {
  cancelAnimationFrame(playing);
  playing = null;
  byId("play").textContent = "Play";
}

// Most happens early, so the frame grows with the square of the time.
function play() {
  const seconds = Math.min(PLAY_SECONDS, finalFrame / 4);
  const played = Math.sqrt((byId("step").valueAsNumber % finalFrame) / finalFrame);
  const began = performance.now() - played * seconds * 1000;
  const tick = () => {
    const share = Math.min((performance.now() - began) / (seconds * 1000), 1);
    byId("step").value = Math.round(share ** 2 * finalFrame);
    showFrame();
    if (share < 1) playing = requestAnimationFrame(tick);
    else pause();
  };
  byId("play").textContent = "Pause";
  tick();
}

function buildEntries() {
  for (const entry of data.entries) {
    const button = element("button");
    button.title = "Show or hide";
    button.onclick = () => {
      if (!hidden.delete(entry)) hidden.add(entry);
      showRuns();
    };
    byId("legend").append(button);
    const card = element(
      "section",
      element("h3", swatch(entry), entry.label),
      element("pre", entry.equation.replaceAll(",  ", "\n")),
      element("table"),
      element("p", entry.settings),
      element("p", entry.paper),
    );
    card.className = "card";
    card.style.borderTopColor = entry.style.colour;
    byId("cards").append(card);
  }
  const row = (cells, index) => element("tr", ...cells.map((cell) => element(index ? "td" : "th", cell)));
  byId("ranking").append(...data.table.map(row));
}

function connectControls() {
  Object.assign(byId("step"), { max: finalFrame, value: finalFrame });
  Object.assign(byId("rate"), { max: data.rates.length - 1, value: Math.floor(data.rates.length / 3) });
  byId("rate-control").hidden = data.rates.length === 0;
  byId("play").onclick = () => (playing === null ? play() : pause());
  byId("own-rates").onchange = showRuns;
  byId("step").oninput = () => {
    pause();
    showFrame();
  };
  byId("rate").oninput = () => {
    byId("own-rates").checked = false;
    showRuns();
  };
}

byId("first-seed").hidden = data.seeds === 1;
byId("left").hidden = !hasLeft;
byId("sweep").hidden = !hasSweep;
byId("plots").classList.toggle("no-left", !hasLeft);
byId("plots").classList.toggle("no-sweep", !hasSweep);
buildEntries();
connectControls();
showRuns();
