// Memory over time, stacked by category, with the limit, and the table that is its legend.
import { byId, bytes, count, delta, html, input, replace, svg } from "./dom.js";
import { report } from "./model.js";

const CHART = { left: 62, right: 14, top: 22, bottom: 24, height: 240 };
const PARTS = [...report.categories, "outside RSS"];
/** What seldom changes lies at the bottom, so that growth stands on level ground. */
const STACKING = [3, 4, 2, 5, 0, 1, 6];
const SUMMED_MOMENTS = 200;
/** A limit that is further above the peak than this would flatten the chart, and is drawn out of scale. */
const NEAR_LIMIT = 8;

/** @type {{moments: number[][], before: number[], growth: number[], x: (ms: number) => number, cursor: number}} */
const charted = { moments: [], before: [], growth: [], x: () => 0, cursor: -1 };

/** @param {number[]} values */
function total(values) {
  return values.reduce((sum, value) => sum + value, 0);
}

/** A process counts from its first moment, and up to its last if it has ended. @param {import("./model.js").Process[]} processes */
function summed(processes) {
  const end = processes.reduce((latest, { timeline }) => Math.max(latest, timeline[timeline.length - 1]?.[0] ?? 0), 0);
  const start = processes.reduce((first, { timeline }) => Math.min(first, timeline[0]?.[0] ?? end), end);
  const times = Array.from({ length: SUMMED_MOMENTS + 1 }, (_, step) => start + ((end - start) * step) / SUMMED_MOMENTS);
  const moments = times.map((time) => [time, ...PARTS.map(() => 0)]);
  for (const { timeline, ending } of processes) {
    let index = -1;
    for (const moment of moments) {
      while (index + 1 < timeline.length && timeline[index + 1][0] <= moment[0]) index++;
      if (index < 0 || (ending && index === timeline.length - 1 && moment[0] > timeline[index][0])) continue;
      PARTS.forEach((_, part) => (moment[part + 1] += timeline[index][part + 1]));
    }
  }
  return moments;
}

/** A sum has a limit only if its processes are under the same one. @param {import("./model.js").Process[]} processes */
function limitOf(processes) {
  const [{ host, limit, limitName, limitGroup, machine }] = processes;
  if (processes.some((process) => process.host !== host)) return null;
  const isShared = processes.every((process) => process.limit === limit && process.limitGroup === limitGroup);
  if (limit && isShared) return { size: limit, name: limitName };
  return machine ? { size: machine, name: "machine\u2019s memory" } : null;
}

/** @param {number} ms */
function duration(ms) {
  const [unit, length] = ms >= 1728e5 ? ["d", 864e5] : ms >= 72e5 ? ["h", 36e5] : ms >= 12e4 ? ["min", 6e4] : ["s", 1e3];
  return { unit, length };
}

/** @param {number} end @param {number} step */
function multiples(end, step) {
  return Array.from({ length: Math.floor(end / step) + 1 }, (_, index) => index * step);
}

function showAccount() {
  const { moments, before, growth, cursor } = charted;
  const [first, now] = [moments[0], moments[cursor < 0 ? moments.length - 1 : cursor]];
  const change = (/** @type {number} */ part) => (cursor < 0 ? growth[part] : undefined) ?? now[part + 1] - first[part + 1];
  const size = (/** @type {number} */ part) => (cursor < 0 && part < growth.length ? before[part] + growth[part] : now[part + 1]);
  const line = (/** @type {import("./dom.js").Child[]} */ name, /** @type {number[]} */ parts, style = "") =>
    html("tr", { class: style }, [
      html("td", {}, name),
      html("td", { class: "number" }, [delta(total(parts.map(size))).replace("+", "")]),
      html("td", { class: "number" }, [delta(total(parts.map(change)))]),
    ]);
  const row = (/** @type {number} */ part) =>
    (size(part) !== 0 || moments.some((moment) => moment[part + 1] > 0)) &&
    line([html("span", { class: "swatch", style: `background: var(--part${part})` }), PARTS[part]], [part]);
  const { unit, length } = duration(now[0]);
  const when = cursor < 0 ? "At the end" : `At ${(now[0] / length).toFixed(1)} ${unit}`;
  const head = ["Category", when, "Change"].map((name, index) => html("th", { scope: "col", class: index ? "number" : "" }, [name]));
  const resident = STACKING.slice(0, -1).reverse();
  const rows = [...resident.map(row), line(["Resident"], resident, "sum"), row(PARTS.length - 1)];
  replace(byId("account"), [html("thead", {}, [html("tr", {}, head)]), html("tbody", {}, rows)]);
  const x = cursor < 0 ? -10 : charted.x(now[0]);
  for (const end of ["x1", "x2"]) byId("cursor").setAttribute(end, String(x));
}

/** @param {number[][]} moments @param {{size: number, name: string}?} limit @param {number} peak */
function drawChart(moments, limit, peak) {
  const width = byId("chart").clientWidth;
  const isToScale = limit && (input("to-limit").checked || limit.size <= peak);
  const top = isToScale ? Math.max(limit.size, peak) : peak * 1.25;
  const end = Math.max(moments[moments.length - 1][0], 1);
  const x = (/** @type {number} */ ms) => CHART.left + (ms / end) * (width - CHART.left - CHART.right);
  const y = (/** @type {number} */ size) => CHART.top + (1 - size / top) * (CHART.height - CHART.top - CHART.bottom);
  const across = (/** @type {number} */ height, style = "") =>
    svg("line", { class: style, x1: x(0), x2: x(end), y1: height, y2: height });

  const sizes = multiples(top, 2 ** Math.ceil(Math.log2(top / 5))).flatMap((size) => [
    across(y(size)),
    svg("text", { x: CHART.left - 8, y: y(size) + 4, "text-anchor": "end" }, [bytes(size).replace(".0", "")]),
  ]);
  const { unit, length } = duration(end);
  const steps = [0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1, 2, 5, 10, 20, 50, 100];
  const step = steps.find((step) => end / length / step <= width / 90) ?? end / length;
  const times = multiples(end / length, step).map((time) =>
    svg("text", { x: x(time * length), y: CHART.height - 6, "text-anchor": "middle" }, [`${Number(time.toFixed(3))} ${unit}`]));
  const edge = (/** @type {number} */ layers) =>
    moments.map((moment) => `${x(moment[0])},${y(total(STACKING.slice(0, layers).map((part) => moment[part + 1])))}`);
  const areas = STACKING.map((part, layer) =>
    svg("polygon", { "data-part": PARTS[part], fill: `var(--part${part})`, points: [...edge(layer + 1), ...edge(layer).reverse()].join(" ") }));
  const height = isToScale ? y(limit.size) : CHART.top;
  const label = limit && `${limit.name}: ${bytes(limit.size)}${isToScale ? "" : ", far above \u2191"}`;
  const style = isToScale ? "limit" : "limit far";
  const bound = !limit ? [] : [across(height, style), svg("text", { class: style, x: x(0), y: height - 6 }, [label])];
  const cursor = svg("line", { id: "cursor", class: "cursor", y1: CHART.top, y2: y(0) });
  replace(byId("chart"), [svg("svg", { width, height: CHART.height, "aria-hidden": "true" }, [...sizes, ...times, ...areas, ...bound, cursor])]);
  return x;
}

/** @param {import("./model.js").Scope} scope @param {boolean} choosesScale */
export function showChart(scope, choosesScale) {
  const processes = input("sum").checked ? scope.processes : scope.processes.slice(0, 1);
  const isSum = processes.length > 1;
  const moments = isSum ? summed(processes) : (processes[0]?.timeline ?? []);
  byId("memory").hidden = moments.length === 0;
  if (moments.length === 0) return;
  const [limit, peak] = [limitOf(processes), Math.max(1024, ...moments.map((moment) => total(moment.slice(1))))];
  if (choosesScale) input("to-limit").checked = limit !== null && limit.size <= NEAR_LIMIT * peak;
  /** @type {HTMLElement} */ (input("sum").parentElement).hidden = scope.processes.length < 2;
  /** @type {HTMLElement} */ (input("to-limit").parentElement).hidden = !limit;
  const name = isSum ? `${count(processes.length, "process")}; memory that they share counts in each` : processes[0].title;
  byId("charted").textContent = report.processes.length > 1 ? name : "";
  replace(byId("remarks"), isSum ? [] : processes[0].remarks.map((remark) => html("p", {}, [remark])));
  Object.assign(charted, isSum ? { before: [], growth: [] } : { before: processes[0].before, growth: processes[0].growth });
  Object.assign(charted, { moments, x: drawChart(moments, limit, peak), cursor: -1 });
  showAccount();
}

export function listenToChart() {
  const chart = byId("chart");
  const point = (/** @type {number} */ cursor) => {
    charted.cursor = cursor;
    showAccount();
  };
  chart.addEventListener("pointermove", (event) => {
    const x = event.clientX - chart.getBoundingClientRect().left;
    const distances = charted.moments.map((moment) => Math.abs(charted.x(moment[0]) - x));
    point(distances.indexOf(Math.min(...distances)));
  });
  for (const leaving of ["pointerleave", "blur"]) chart.addEventListener(leaving, () => point(-1));
  chart.addEventListener("keydown", (event) => {
    const last = charted.moments.length - 1;
    const now = charted.cursor < 0 ? last : charted.cursor;
    const next = { ArrowLeft: now - 1, ArrowRight: now + 1, Home: 0, End: last }[event.key];
    if (next === undefined) return;
    event.preventDefault();
    point(Math.max(0, Math.min(last, next)));
  });
}
