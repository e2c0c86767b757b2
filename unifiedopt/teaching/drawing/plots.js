// The plotly traces and layouts of the three panels, for the runs and the frame that are chosen.
"use strict";

const data = JSON.parse(document.getElementById("data").textContent);
const INK = "#1c1f24";

// Plotly reads a subset of HTML in names.
const asText = (text) => text.replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");
const clip = (values, [low, high]) => values.map((v) => (v === null ? null : Math.min(Math.max(v, low), high)));
// A line can leave through the top, but a loss of 0 has no place on a logarithmic axis.
const lift = (values, [low]) => clip(values, [low, Infinity]);
const lastFrame = (run, frame) => Math.min(frame, run.loss.mean.length - 1);
const hasDiverged = (run, frame) => frame >= run.loss.mean.length;

function line(entry, x, y, more = {}) {
  const { colour, dash, weight } = entry.style;
  return {
    x, y,
    name: asText(entry.label),
    mode: "lines",
    line: { color: colour, dash, width: 2.2 * weight, simplify: false },
    marker: { color: colour, size: 5 },
    hoverlabel: { namelength: -1 },
    ...more,
  };
}

function head(entry, x, y, { crossed = false, scale = 1 } = {}) {
  const { colour, marker, weight } = entry.style;
  const size = 13 * scale * Math.sqrt(weight);
  return line(entry, x, y, {
    mode: "markers",
    marker: { color: colour, size, symbol: crossed ? "x" : marker, line: { color: "white", width: 1 } },
  });
}

// A closed outline for each stretch of values between divergences.
function band(entry, x, { low, high }, range) {
  if (!low) return [];
  const stretches = [[]];
  low.forEach((value, i) => (value === null ? stretches.push([]) : stretches.at(-1).push(i)));
  const outline = (lower, upper) =>
    stretches.flatMap((known) => [...known.map((i) => lower[i]), ...known.map((i) => upper[i]).reverse(), null]);
  const look = { fill: "toself", fillcolor: `${entry.style.colour}2e`, mode: "none", hoverinfo: "skip" };
  return [{ x: outline(x, x), y: clip(outline(low, high), range), ...look }];
}

function axis(title, more = {}) {
  return { title: { text: title, standoff: 6 }, zeroline: false, gridcolor: "#e6e8ec", automargin: true, ...more };
}

function logAxis(title, [low, high], more = {}) {
  const decades = Math.log10(high / low);
  const powers = { exponentformat: "power", dtick: Math.ceil(decades / 7) };
  return axis(title, { type: "log", ...(decades > 2 ? powers : { minorloglabels: "complete", nticks: 5 }), ...more });
}

function lossAxis(title, range) {
  return data.logLoss ? logAxis(title, range, { range: range.map(Math.log10) }) : axis(title, { range: [...range] });
}

function layout(xaxis, yaxis, more = {}) {
  const font = { family: "system-ui, sans-serif", size: 15, color: INK };
  const margin = { l: 70, r: 14, t: 14, b: 48 };
  return { xaxis, yaxis, font, margin, showlegend: false, hovermode: "closest", uirevision: "kept", ...more };
}

function contourTrace({ x, y, bands, levels, colours }) {
  const ticks = levels.map((_, i) => i).filter((i) => i % 2);
  return {
    type: "contour", x, y, z: bands,
    colorscale: [[0, colours[0]], [1, colours[1]]],
    contours: { start: 1, end: Math.max(levels.length - 2, 1), size: 1 },
    line: { color: "#9aa1ad", width: 0.6, smoothing: 0 },
    colorbar: {
      title: { text: data.lossLabel, side: "top" },
      thickness: 12,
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
  };
}

function pathsPanel(shown, frame) {
  const { window: [left, right, bottom, top], start, minima } = data.surface;
  const mode = data.steps.length <= 101 ? "lines+markers" : "lines";
  const layered = [...shown].sort((a, b) => a.entry.style.layer - b.entry.style.layer);
  const lines = layered.map(({ entry, run }) =>
    line(entry, ...run.paths[0].map((values) => values.slice(0, Math.min(frame, run.pathEnd) + 1)), { mode }));
  const heads = shown.flatMap(({ entry, run }) => {
    const at = (paths) => [0, 1].map((i) => paths.map((path) => path[i][Math.min(frame, run.pathEnd)]));
    return [
      head(entry, ...at(run.paths.slice(1)), { scale: 0.55 }),
      head(entry, ...at(run.paths.slice(0, 1)), { crossed: frame > run.pathEnd }),
    ];
  });
  const marks = [landmark("start", [start], "circle-open", 10), landmark("minimum", minima, "star-open", 22)];
  return {
    data: [contourTrace(data.surface), ...lines, ...heads, ...marks],
    layout: layout(
      axis("x", { range: [left, right], showgrid: false }),
      axis("y", { range: [bottom, top], showgrid: false }),
    ),
  };
}

// The whole run is drawn faintly, and the part up to the frame in full.
function seriesPanel(shown, frame, key, yaxis, range = [-Infinity, Infinity]) {
  const traces = shown.flatMap(({ entry, run }) => {
    const y = lift(run[key].mean, range);
    const last = lastFrame(run, frame);
    return [
      ...band(entry, data.steps, run[key], range),
      line(entry, data.steps, y, { opacity: 0.2, hoverinfo: "skip" }),
      line(entry, data.steps, y.slice(0, last + 1)),
      { ...head(entry, [data.steps[last]], clip([y[last]], range), { crossed: hasDiverged(run, frame) }), cliponaxis: false },
    ];
  });
  return { data: traces, layout: layout(axis("step", { range: [0, data.steps.at(-1) * 1.02] }), yaxis) };
}

function leftPanel(shown, frame) {
  return data.surface ? pathsPanel(shown, frame) : seriesPanel(shown, frame, "tracked", axis(data.tracked[0]));
}

function curvesPanel(shown, frame, range) {
  return seriesPanel(shown, frame, "loss", lossAxis(data.lossLabel, range), range);
}

function sweepPanel(shown) {
  const range = data.sweepRange;
  const traces = shown.flatMap(({ entry, run }, row) => {
    const { rates, mean } = entry.sweep;
    const lost = rates.filter((_, i) => mean[i] === null);
    const cross = { color: entry.style.colour, symbol: "x-thin-open", size: 8, line: { width: 2 } };
    return [
      ...band(entry, rates, entry.sweep, range),
      line(entry, rates, lift(mean, range), { mode: "lines+markers" }),
      line(entry, lost, lost.map(() => 0.97 - 0.05 * (row % 8)), {
        mode: "markers", marker: cross, yaxis: "y2", hoverinfo: "x+name+text", text: "diverged",
      }),
      { ...head(entry, [run.numericRate], clip([run.finalLoss], range)), cliponaxis: false },
    ];
  });
  const tried = data.entries.flatMap((entry) => entry.sweep.rates);
  const anyLost = shown.some(({ entry }) => entry.sweep.mean.includes(null));
  return {
    data: traces,
    layout: layout(
      logAxis(`learning rate${anyLost ? " (× diverged)" : ""}`, [Math.min(...tried), Math.max(...tried)]),
      lossAxis("final loss", range),
      { yaxis2: { overlaying: "y", range: [0, 1], visible: false, fixedrange: true } },
    ),
  };
}
