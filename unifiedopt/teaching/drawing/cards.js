// The words and figures around the plots: cards, rankings and the legend. Labels enter as text nodes only.

const GLYPHS = {
  circle: "●", square: "■", "triangle-up": "▲", diamond: "◆",
  "triangle-down": "▼", pentagon: "⬟", star: "★", hexagon: "⬢",
};
const weightNames = [
  ...new Set(data.entries.flatMap((entry) => entry.runs.flatMap((run) => run.state.map(({ weight }) => weight)))),
].filter(Boolean);

function element(tag, properties, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

// Text in which no line can break inside a number, not even after the minus of 1e-05.
function words(text) {
  const parts = String(text).split(/(-?\d[\d.]*(?:e[-+]?\d+)?)/);
  return parts.map((part, i) => (i % 2 ? element("span", { className: "whole" }, part) : part));
}

function number(value) {
  if (value === null) return "overflow";
  const plain = value === 0 || (Math.abs(value) >= 1e-3 && Math.abs(value) < 1e5);
  return plain ? String(Number(value.toPrecision(4))) : value.toExponential(2);
}

function swatch(entry) {
  const { marker, dash, colour } = entry.style;
  const glyph = GLYPHS[marker] + { solid: "", dash: " ╌", dot: " ┈" }[dash];
  return element("span", { className: "swatch", style: `color: ${colour}` }, glyph);
}

function fillCard(card, entry) {
  const options = weightNames.map((name, value) => element("option", { value }, name));
  const select = element("select", { autocomplete: "off" }, ...options);
  card.style.borderTopColor = entry.style.colour;
  card.replaceChildren(
    element("h3", {}, swatch(entry), ...words(entry.label)),
    element("label", { hidden: options.length === 0 }, "State of ", select),
    element("table"),
    element("p", { hidden: data.seeds === 1 }, "The loss is the mean of the seeds, and the state is the first seed's."),
    element("p", { hidden: !entry.averaged }, "The loss and the path are those of the averaged weights."),
    element("pre", {}, ...words(entry.equation.replaceAll(",  ", "\n"))),
    element("p", {}, ...words(entry.settings)),
    element("p", {}, entry.paper),
  );
  return card;
}

function stateRows({ entry, run, best }, frame, weightName) {
  const rates = [[entry.rateName, run.scheduled ? number(run.scheduled[lastFrame(run, frame)]) : run.rate]];
  if (best) rates.push(["ranked at rate", best.rate]);
  if (hasDiverged(run, frame)) return [...rates, ["diverged", `at step ${run.divergedAt}`]];
  const ofAll = data.seeds > 1 ? ", mean" : "";
  const rows = [...rates, [data.lossLabel + ofAll, number(run.loss.mean[frame])]];
  if (run.tracked) rows.push([data.tracked[0] + ofAll, number(run.tracked.mean[frame])]);
  if (run.paths) rows.push(["x, y", run.paths[0].map((values) => number(values[frame])).join(", ")]);
  for (const { slot, weight, values } of run.state) {
    if (!weight || weight === weightName) rows.push([slot, values[frame]?.map(number).join(", ") ?? "not set yet"]);
  }
  return rows;
}

function showState(card, shown, frame, weight) {
  const row = ([name, value]) => element("tr", {}, element("th", {}, name), element("td", {}, ...words(value)));
  card.querySelector("table").replaceChildren(...stateRows(shown, frame, weightNames[weight]).map(row));
  card.querySelector("select").value = weight;
}

function showLegendButton(button, { entry, run, best }, pressed) {
  const named = entry.label.match(/lr=([^,)]+)/)?.[1];
  const rate = named === run.rate ? "" : `, ${named ? "here at " : best ? "calm " : ""}${entry.rateName} ${run.rate}`;
  const fate = run.divergedAt === null ? "" : `: diverged at step ${run.divergedAt}`;
  button.replaceChildren(swatch(entry), ...words(entry.label + rate + fate));
  button.setAttribute("aria-pressed", pressed);
}

function fillTable(table, header, rows) {
  const heading = element("tr", {}, ...header.map((name) => element("th", {}, name)));
  table.replaceChildren(element("thead", {}, heading), element("tbody", {}, ...rows));
}

// `basis` says which rates are ranked, and `chosen` is the index of the entry whose state is beside the plots.
function showRanking({ winner, ranking, table: [header, ...rows], method }, basis, chosen) {
  byId("winner").replaceChildren(...words(winner), element("small", {}, ...words(basis)));
  byId("winner").style.borderLeftColor = data.entries[ranking[0].entry].style.colour;
  byId("method").replaceChildren(...words(method));
  byId("ranking-title").replaceChildren(...words(`Ranking, ${basis}`));
  const cell = (text, column) => {
    const node = element("td", { className: column === 1 ? "label" : "" }, ...words(text));
    if (column > 1 && header[column] !== "notes") node.dataset.name = header[column];
    return node;
  };
  fillTable(byId("ranking"), header, rows.map((cells) => element("tr", {}, ...cells.map(cell))));

  const leaders = ranking.map(({ entry: index, rank, rate, result }) => {
    const entry = data.entries[index];
    const name = element("button", { className: "label" }, swatch(entry), ...words(entry.label));
    const figure = (text) => element("td", { className: "whole" }, text);
    const cells = [figure(rank), element("td", { title: "Show its state" }, name), figure(rate), figure(result)];
    const row = element("tr", { className: index === chosen ? "chosen" : "" }, ...cells);
    row.dataset.entry = index;
    return row;
  });
  const hadFocus = byId("leaders").contains(document.activeElement);
  fillTable(byId("leaders").firstElementChild, ["#", "optimizer", "rate", "final loss"], leaders);
  if (hadFocus) byId("leaders").querySelector(".chosen button").focus();
}
