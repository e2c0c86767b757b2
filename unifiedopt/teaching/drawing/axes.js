// The axes and the frame of a panel, fitted to its size on the screen and to the reader's zoom.
"use strict";

const byId = (id) => document.getElementById(id);
const data = JSON.parse(byId("data").textContent);
const INK = "#1c1f24";

// By panel, the ranges that the reader has zoomed to, in plotly's units: decades on a logarithmic axis.
const zooms = { left: {}, curves: {}, sweep: {} };
const isNarrow = () => matchMedia("(max-width: 700px)").matches;
const hasToolbar = () => !isNarrow() && !matchMedia("(pointer: coarse)").matches;
const fontSize = () => 0.92 * parseFloat(getComputedStyle(document.documentElement).fontSize);

function noteZoom(id, change) {
  for (const name of ["xaxis", "yaxis"]) {
    if (change[`${name}.autorange`]) delete zooms[id][name];
    else if (Object.keys(change).some((key) => key.startsWith(`${name}.range`))) {
      zooms[id][name] = [...byId(id).layout[name].range];
    }
  }
}

function multiples(step, low, high) {
  const first = Math.ceil(low / step);
  return Array.from({ length: Math.floor(high / step) - first + 1 }, (_, i) => (first + i) * step);
}

// The most round numbers between 10^low and 10^high whose labels stay `gap` decades apart.
function logTicks(low, high, gap) {
  const decades = multiples(1, low - 1, high);
  const ladders = [[1, 2, 5], [1, 3]].map((rungs) => decades.flatMap((d) => rungs.map((rung) => rung * 10 ** d)));
  const strides = [1, 2, 3, 4, 5, 10, 20, 50, 100].map((stride) => multiples(stride, low, high).map((d) => 10 ** d));
  const unit = 10 ** Math.floor(Math.log10(10 ** high - 10 ** low));
  const even = [0.1, 0.2, 0.5, 1, 2, 5].map((step) => multiples(step * unit, 10 ** low, 10 ** high));
  const [best = []] = [...strides, ...(high - low < 3 ? ladders : []), ...(high - low < 1 ? even : [])]
    .map((ticks) => ticks.filter((tick) => low <= Math.log10(tick) && Math.log10(tick) <= high))
    .filter((ticks) => ticks.every((tick, i) => i === 0 || Math.log10(tick / ticks[i - 1]) >= gap))
    .sort((a, b) => b.length - a.length);
  return best;
}

function tickLabels(ticks) {
  const rounded = ticks.map((tick) => Number(tick.toPrecision(10)));
  const powers = rounded.map((tick) => tick.toExponential().split("e"));
  const plain = rounded.every((tick) => tick >= 1e-3 && tick < 1e4);
  const power = (n) => `10<sup>${Number(n)}</sup>`.replace("-", "−");
  return plain ? rounded.map(String) : powers.map(([digits, n]) => (digits === "1" ? "" : `${digits}×`) + power(n));
}

function axis(id, name, { title, range, log = false, ...more }) {
  const shown = zooms[id][name] ?? (log ? range.map(Math.log10) : range);
  const look = { zeroline: false, gridcolor: "#e6e8ec", automargin: true, tickangle: 0, fixedrange: !hasToolbar() };
  const heading = { text: title, standoff: 6, font: { size: fontSize() } };
  const plain = { title: heading, range: shown && [...shown], autorange: !shown, ...look, ...more };
  if (!log) return plain;
  const [length, label] = name === "xaxis" ? [byId(id).clientWidth, 3.6] : [byId(id).clientHeight, 1.7];
  const tickvals = logTicks(...shown, ((shown[1] - shown[0]) * label) / Math.max(length / fontSize() - 6, 2));
  return { ...plain, type: "log", tickvals, ticktext: tickLabels(tickvals) };
}

function layout(id, x, y) {
  const size = fontSize();
  return {
    xaxis: axis(id, "xaxis", x),
    yaxis: axis(id, "yaxis", y),
    width: byId(id).clientWidth,
    height: byId(id).clientHeight,
    font: { family: "system-ui, sans-serif", size, color: INK },
    margin: { l: 4 * size, r: size, t: hasToolbar() ? 30 : size, b: 3 * size }, // the toolbar lies in the top one
    dragmode: hasToolbar() ? (byId(id).layout?.dragmode || "zoom") : false,
    showlegend: false,
    hovermode: "closest",
  };
}
