// The reader's choices, the controls that change them, and the drawing of the page from them.

const PLAY_SECONDS = 10;
const finalFrame = data.steps.length - 1;
const hasLeft = data.tracked.length > 0;
const hasSweep = data.entries.some((entry) => entry.sweep.rates.length > 1);
const { checksum } = byId("data").dataset;

// Everything on the page is drawn from this, the controls too. The browser's history keeps it for Back and reload.
const choice = {
  frame: finalFrame,
  ownRates: true,
  calm: data.calm,
  rate: Math.floor(data.rates.length / 3),
  hidden: [],
  entry: data.views.best.ranking[0].entry,
  weight: 0,
  ...(history.state?.checksum === checksum ? history.state.choice : {}),
};
const stale = { runs: false, frame: false };
let playing = null;
let drawing = false;

function view() {
  return choice.ownRates ? (choice.calm && data.views.calm) || data.views.best : data.views.shared[choice.rate];
}

// Each entry with its run in this view. `best` is the ranked run, where a calmer one stands in for it.
function runs() {
  return data.entries.map((entry, index) => {
    const [run, best] = [view(), data.views.best].map((each) => entry.runs[each.runs[index]]);
    return { entry, run, best: choice.ownRates && best !== run ? best : null };
  });
}

// For a new frame it is quicker to move the lines than to lay out the plot again, but that erases contours.
async function put(id, panel, anew) {
  const movable = panel.data.length > 0 && panel.data.every((trace) => trace.type !== "contour");
  const atOnce = { transition: { duration: 0 }, frame: { duration: 0, redraw: false } };
  if (movable && !anew) return Plotly.animate(id, { data: panel.data }, atOnce);
  const config = {
    displaylogo: false,
    displayModeBar: hasToolbar() && "hover",
    modeBarButtons: [["toImage", "zoom2d", "pan2d", "autoScale2d"]],
    doubleClick: "autosize",
  };
  const isNew = !byId(id).on;
  await Plotly.react(id, { ...panel, config });
  if (!isNew) return;
  byId(id).on("plotly_relayout", (change) => {
    noteZoom(id, change);
    draw(true);
  });
}

// One drawing at a time, of the newest choice, so that a fast drag leaves no queue behind.
async function draw(newRuns) {
  stale.frame = true;
  stale.runs ||= newRuns;
  if (drawing) return;
  drawing = true;
  byId("plots").setAttribute("aria-busy", true);
  while (stale.frame) {
    const [shown, anew] = [runs().filter((_, index) => !choice.hidden.includes(index)), stale.runs];
    stale.runs = stale.frame = false;
    const panels = { curves: curvesPanel(shown, choice.frame, view().curveRange) };
    if (hasLeft) panels.left = leftPanel(shown, choice.frame);
    if (hasSweep && anew) panels.sweep = sweepPanel(shown);
    await Promise.all(Object.entries(panels).map(([id, panel]) => put(id, panel, anew)));
  }
  byId("plots").setAttribute("aria-busy", false);
  drawing = false;
}

function showControls() {
  byId("step").value = choice.frame;
  byId("step-shown").value = data.steps[choice.frame];
  byId("rate").value = choice.rate;
  byId("rate-shown").value = data.rates[choice.rate] ?? "";
  byId("own-rates").checked = choice.ownRates;
  byId("calm").checked = choice.calm;
  byId("calm").disabled = !choice.ownRates;
  byId("calm-control").classList.toggle("idle", !choice.ownRates);
  byId("rate-control").classList.toggle("idle", choice.ownRates);
}

function showRuns() {
  const own = data.tuned ? "each at its best rate" : "each at its own rate";
  const calm = view() === data.views.calm ? "; calmer runs are drawn" : "";
  showRanking(view(), choice.ownRates ? own + calm : `all at the rate ${data.rates[choice.rate]}`, choice.entry);
  measure();
  fillCard(byId("chosen"), data.entries[choice.entry]);
  const buttons = byId("legend").children;
  runs().forEach((shown, index) => showLegendButton(buttons[index], shown, !choice.hidden.includes(index)));
}

function remember() {
  try {
    history.replaceState({ checksum, choice }, "");
  } catch {
    // A browser may refuse this in a notebook's frame, or when it comes too often. The page then opens afresh.
  }
}

function choose(change) {
  Object.assign(choice, change);
  const newRuns = !("frame" in change || "weight" in change);
  showControls();
  if (newRuns) showRuns();
  runs().forEach((shown, index) => showState(byId("cards").children[index], shown, choice.frame, choice.weight));
  showState(byId("chosen"), runs()[choice.entry], choice.frame, choice.weight);
  if (playing === null) remember();
  draw(newRuns);
}

function stopAt(frame) {
  cancelAnimationFrame(playing);
  playing = null;
  byId("play").textContent = "Play";
  choose({ frame: clamp(frame, [0, finalFrame]) });
}

// Most happens early, so the frame grows with the square of the time.
function play() {
  const seconds = Math.min(PLAY_SECONDS, finalFrame / 4);
  const began = performance.now() - Math.sqrt((choice.frame % finalFrame) / finalFrame) * seconds * 1000;
  const tick = () => {
    const share = (performance.now() - began) / (seconds * 1000);
    if (share >= 1) return stopAt(finalFrame);
    playing = requestAnimationFrame(tick);
    choose({ frame: Math.round(share ** 2 * finalFrame) });
  };
  byId("play").textContent = "Pause";
  tick();
}

// Left and right step wherever the focus is. Up and down are left to the page, or to the slider that has the focus.
function stepByKey(event) {
  const direction = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
  if (!direction || event.altKey || event.ctrlKey || event.metaKey) return;
  event.preventDefault();
  stopAt(choice.frame + direction * (event.shiftKey ? 10 : 1));
}

function buildEntries() {
  data.entries.forEach((entry, index) => {
    const toggle = () => {
      const others = choice.hidden.filter((other) => other !== index);
      choose({ hidden: choice.hidden.includes(index) ? others : [...others, index] });
    };
    byId("legend").append(element("button", { title: "Show or hide", onclick: toggle }));
    byId("cards").append(fillCard(element("section", { className: "card" }), entry));
  });
}

function connectControls() {
  byId("step").max = finalFrame;
  byId("rate").max = data.rates.length - 1;
  byId("rate-control").hidden = byId("view-control").hidden = data.rates.length === 0;
  byId("calm-control").hidden = data.views.calm === null;
  byId("play").onclick = () => (playing === null ? play() : stopAt(choice.frame));
  byId("step").oninput = ({ target }) => stopAt(target.valueAsNumber);
  byId("rate").oninput = ({ target }) => choose({ ownRates: false, rate: target.valueAsNumber });
  byId("own-rates").onchange = ({ target }) => choose({ ownRates: target.checked });
  byId("calm").onchange = ({ target }) => choose({ calm: target.checked });
  byId("leaders").onclick = ({ target }) => {
    const row = target.closest("[data-entry]");
    if (row) choose({ entry: Number(row.dataset.entry) });
  };
  addEventListener("change", ({ target }) => target.matches("select") && choose({ weight: Number(target.value) }));
  addEventListener("keydown", stepByKey, { capture: true });
  // A browser that puts old values back into the controls has done so by now.
  addEventListener("pageshow", showControls);
}

function measure() {
  byId("stage").style.setProperty("--above", `${byId("stage").offsetTop}px`);
}

function fitPlots() {
  document.body.classList.toggle("map", data.surface !== null);
  byId("left").hidden = !hasLeft;
  byId("sweep").hidden = !hasSweep;
  byId("plots").classList.toggle("no-left", !hasLeft);
  byId("plots").classList.toggle("no-sweep", !hasSweep);
  // Plotly never sees a finger, so a swipe scrolls. A tap still arrives as a mouse event, and shows a label.
  byId("plots").addEventListener("touchstart", (event) => event.stopPropagation(), { capture: true, passive: true });
  const above = new ResizeObserver(measure);
  for (const part of [document.querySelector("header"), byId("controls")]) above.observe(part);
  const fits = (plot) => plot.layout?.width === plot.clientWidth && plot.layout.height === plot.clientHeight;
  new ResizeObserver(() => fits(byId("curves")) || draw(true)).observe(byId("plots"));
}

buildEntries();
connectControls();
fitPlots();
choose({});
