// The plotly traces of the three panels, for the runs and the frame that are chosen.

// Plotly reads a subset of HTML in names.
const asText = (text) => text.replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");
const clamp = (value, [low, high]) => (value === null ? null : Math.min(Math.max(value, low), high));
// A line can leave through the top, but a loss of 0 has no place on a logarithmic axis.
const lift = (values, [low]) => values.map((value) => clamp(value, [low, Infinity]));
const lastFrame = (run, frame) => Math.min(frame, run.loss.mean.length - 1);
const hasDiverged = (run, frame) => frame >= run.loss.mean.length;

// What is drawn may be held at the edge of the plot, so a hover label reads its numbers from `rows`.
function readout(names, rows) {
  const field = (name, i) => `${name} %{customdata[${i}]:${name === "step" ? "d" : ".4~g"}}`;
  return { customdata: rows, hovertemplate: names.map(field).join("<br>") };
}

function line(entry, x, y, more = {}) {
  const { colour, dash, weight } = entry.style;
  return {
    x, y,
    name: asText(entry.label),
    mode: "lines",
    line: { color: colour, dash, width: (fontSize() / 6.5) * weight, simplify: false },
    marker: { color: colour, size: 5 },
    hoverlabel: { namelength: -1 },
    ...more,
  };
}

// The entry's marker: hollow while the run is beyond the edge at which it is drawn, and a cross once it has diverged.
function head(entry, x, y, { crossed = false, beyond = false, scale = 1, ...more }) {
  const { colour, marker, weight } = entry.style;
  const [fill, rim, width] = beyond && !crossed ? ["white", colour, 2] : [colour, "white", 1];
  const size = fontSize() * scale * Math.sqrt(weight);
  const look = { color: fill, size, symbol: crossed ? "x" : marker, line: { color: rim, width } };
  return line(entry, x, y, { mode: "markers", marker: look, cliponaxis: false, ...more });
}

// A closed outline for each stretch of values between divergences.
function band(entry, x, { low, high }, range) {
  if (!low) return [];
  const stretches = [[]];
  low.forEach((value, i) => (value === null ? stretches.push([]) : stretches.at(-1).push(i)));
  const outline = (lower, upper) =>
    stretches.flatMap((known) => [...known.map((i) => lower[i]), ...known.map((i) => upper[i]).reverse(), null]);
  const look = { fill: "toself", fillcolor: `${entry.style.colour}2e`, mode: "none", hoverinfo: "skip" };
  return [{ x: outline(x, x), y: outline(low, high).map((value) => clamp(value, range)), ...look }];
}

function contourTrace({ x, y, bands, levels, colours }) {
  const ticks = levels.map((_, i) => i).filter((i) => i % 2);
  return {
    type: "contour", x, y, z: bands,
    colorscale: [[0, colours[0]], [1, colours[1]]],
    contours: { start: 1, end: Math.max(levels.length - 2, 1), size: 1 },
    line: { color: "#9aa1ad", width: 0.6, smoothing: 0 },
    showscale: byId("left").clientWidth > 32 * fontSize(),
    colorbar: {
      title: { text: data.lossLabel, side: "top" },
      thickness: 10,
      xpad: 2,
      tickvals: ticks,
      ticktext: ticks.map((i) => levels[i]),
    },
    hoverinfo: "skip",
  };
}

function landmark(name, points, symbol, size) {
  return {
    name, x: points.map((p) => p[0]), y: points.map((p) => p[1]),
    mode: "markers+text", text: name, textposition: "top center",
    marker: { symbol, size, color: INK, line: { width: 1.4 } },
    hoverinfo: "skip",
  };
}

function pathsPanel(shown, frame) {
  const { window: [left, right, bottom, top], start, minima } = data.surface;
  const axes = layout(
    "left",
    { title: data.seeds > 1 ? "x (paths of the first seed)" : "x", range: [left, right], showgrid: false },
    { title: "y", range: [bottom, top], showgrid: false },
  );
  const held = (x, y) => [clamp(x, axes.xaxis.range), clamp(y, axes.yaxis.range)];
  const inView = (x, y) => String(held(x, y)) === String([x, y]);
  const names = ["step", "x", "y"];
  const layered = [...shown].sort((a, b) => a.entry.style.layer - b.entry.style.layer);
  const lines = layered.map(({ entry, run }) => {
    const rows = run.paths[0][0].map((x, i) => [data.steps[i], x, run.paths[0][1][i]]);
    // Jumps from outside the map to outside it would cross out the other paths.
    const onMap = rows.map(([, x, y]) => inView(x, y) || (left <= x && x <= right && bottom <= y && y <= top));
    const kept = (value, i) => (onMap[i - 1] || onMap[i] || onMap[i + 1] ? value : null);
    const path = run.paths[0].map((values) => values.slice(0, frame + 1).map(kept));
    const mode = data.steps.length <= 101 ? "lines+markers" : "lines";
    return line(entry, ...path, { mode, ...readout(names, rows) });
  });
  const heads = shown.flatMap(({ entry, run }) => {
    const last = lastFrame(run, frame);
    const [[x, y], ...others] = run.paths.map((path) => path.map((values) => values[last]));
    const small = { scale: 0.55, cliponaxis: true, hoverinfo: "skip" };
    const look = { crossed: hasDiverged(run, frame), beyond: !inView(x, y) };
    return [
      head(entry, others.map((point) => point[0]), others.map((point) => point[1]), small),
      head(entry, ...held(x, y).map((value) => [value]), { ...look, ...readout(names, [[data.steps[last], x, y]]) }),
    ];
  });
  const marks = [landmark("start", [start], "circle-open", 10), landmark("minimum", minima, "star-open", 22)];
  return { data: [contourTrace(data.surface), ...lines, ...heads, ...marks], layout: axes };
}

// The whole run is drawn faintly, and the part up to the frame in full.
function seriesPanel(id, shown, frame, key, yaxis) {
  const range = yaxis.range ?? [-Infinity, Infinity];
  const names = ["step", (data.seeds > 1 ? "mean " : "") + yaxis.title.split(" (")[0]];
  const traces = shown.flatMap(({ entry, run }) => {
    const y = lift(run[key].mean, range);
    const rows = run[key].mean.map((value, i) => [data.steps[i], value]);
    const last = lastFrame(run, frame);
    const look = { crossed: hasDiverged(run, frame), beyond: y[last] > range[1], ...readout(names, [rows[last]]) };
    return [
      ...band(entry, data.steps, run[key], range),
      line(entry, data.steps, y, { opacity: 0.2, hoverinfo: "skip" }),
      line(entry, data.steps, y.slice(0, last + 1), readout(names, rows)),
      head(entry, [data.steps[last]], [clamp(y[last], range)], look),
    ];
  });
  return { data: traces, layout: layout(id, { title: "step", range: [0, data.steps.at(-1) * 1.02] }, yaxis) };
}

function leftPanel(shown, frame) {
  if (data.surface) return pathsPanel(shown, frame);
  return seriesPanel("left", shown, frame, "tracked", { title: data.tracked[0] });
}

function curvesPanel(shown, frame, range) {
  return seriesPanel("curves", shown, frame, "loss", { title: data.lossLabel, range, log: data.logLoss });
}

function sweepPanel(shown) {
  const range = data.sweepRange;
  const names = ["rate", "final loss"];
  const point = (run) => [[run.numericRate], [clamp(run.finalLoss, range)]];
  const label = (run) => readout(names, [[run.numericRate, run.finalLoss]]);
  const tried = data.entries.flatMap((entry) => entry.sweep.rates);
  const [low, high] = [Math.min(...tried), Math.max(...tried)];
  const traces = shown.flatMap(({ entry, run, best }, row) => {
    if (!entry.sharesRates) {
      // A level for the others to reach.
      const look = { line: { color: entry.style.colour, dash: "dashdot" } };
      const label = readout(["final loss"], [[run.finalLoss], [run.finalLoss]]);
      return [line(entry, [low, high], lift([run.finalLoss, run.finalLoss], range), { ...look, ...label })];
    }
    const { rates, mean } = entry.sweep;
    const lost = rates.filter((_, i) => mean[i] === null);
    const cross = { color: entry.style.colour, symbol: "x-thin-open", size: 7, line: { width: 2 } };
    const ring = { color: entry.style.colour, symbol: "circle-open", size: fontSize(), line: { width: 2 } };
    const rows = rates.map((rate, i) => [rate, mean[i]]);
    return [
      ...band(entry, rates, entry.sweep, range),
      line(entry, rates, lift(mean, range), { mode: "lines+markers", ...readout(names, rows) }),
      line(entry, lost, lost.map(() => 0.97 - 0.05 * (row % 8)), {
        mode: "markers", marker: cross, yaxis: "y2", hovertemplate: "diverged at rate %{x:.4~g}",
      }),
      head(entry, ...point(run), { beyond: run.finalLoss > range[1], ...label(run) }),
      ...(best ? [head(entry, ...point(best), { marker: ring, ...label(best) })] : []),
    ];
  });
  const margin = (high / low) ** 0.04;
  const keys = [
    ...(shown.some(({ best }) => best) ? ["○ best"] : []),
    ...(shown.some(({ entry }) => entry.sweep.mean.includes(null)) ? ["× diverged"] : []),
  ];
  const title = `learning rate${keys.length ? ` (${keys.join(", ")})` : ""}`;
  const x = { title, range: [low / margin, high * margin], log: true };
  const y = { title: "final loss", range, log: data.logLoss };
  const yaxis2 = { overlaying: "y", range: [0, 1], visible: false, fixedrange: true }; // for the crosses
  return { data: traces, layout: { ...layout("sweep", x, y), yaxis2 } };
}
