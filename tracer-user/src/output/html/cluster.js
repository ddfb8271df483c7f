// Many processes: the hosts, the causes that they share, and a row for each.
import { Table, button, byId, bytes, count, html, rate, replace, select, sparkline } from "./dom.js";
import { report } from "./model.js";

/** @type {Table<import("./model.js").Cause>} */
const causeTable = new Table("causes", 5);
/** @type {Table<import("./model.js").Process>} */
const processTable = new Table("processes", 8);
/** @type {Table<[string, string]>} */
const troubleTable = new Table("troubles", 5);

/** Sets a filter, or clears it if it has that value. @param {string} id @param {string} value */
function toggle(id, value) {
  select(id).value = select(id).value === value ? "" : value;
  select(id).dispatchEvent(new Event("change", { bubbles: true }));
}

/** The likeliest first, as their processes are. */
function hostTiles() {
  /** @type {Map<string, {first: import("./model.js").Process, growth: number}>} */
  const hosts = new Map();
  for (const process of report.processes) {
    const host = hosts.get(process.host) ?? { first: process, growth: 0 };
    hosts.set(process.host, { ...host, growth: host.growth + process.rate });
  }
  const tiles = [...hosts].map(([name, { first, growth }], index) => {
    const attributes = { id: `host-${index}`, class: first.verdict, "aria-pressed": String(select("host").value === name) };
    const verdict = html("span", { class: "tag" }, [`${first.verdictName} ${rate(growth)}`]);
    return button(attributes, [html("span", {}, [name]), verdict], () => toggle("host", name));
  });
  return tiles.length > 1 ? html("div", { id: "hosts", role: "group", "aria-label": "Hosts" }, tiles) : null;
}

/** @param {import("./model.js").Scope} scope */
export function showCluster(scope) {
  const section = byId("cluster");
  section.hidden = report.processes.length < 2 && report.troubles.length === 0;
  if (section.hidden) return;
  const focused = document.activeElement?.id;
  const [tiles, inScope] = [hostTiles(), new Set(scope.onHost)];
  const positions = new Map(report.processes.map((process, position) => [process, String(position)]));
  const causes = report.causes.filter((cause) => cause.processes.some((position) => inScope.has(report.processes[position])));
  const hasCauses = causes.length > 0 && report.processes.filter((process) => process.isSuspect).length > 1;
  const chooser = (/** @type {import("./model.js").Process} */ process) => {
    const position = positions.get(process) ?? "";
    const isChosen = select("process").value === position;
    const attributes = { id: `process-${position}`, class: "plain", "aria-pressed": String(isChosen) };
    const name = html(isChosen ? "strong" : "span", {}, [process.title]);
    return button(attributes, [name, process.isOutlier && html("span", { class: "tag leak" }, [" OUTLIER"])], () => toggle("process", position));
  };
  const heading = html("h2", { id: "cluster-title" }, [tiles ? "Cluster" : "Processes"]);
  replace(section, [
    html("div", { class: "bar" }, [heading, html("p", { class: "quiet" }, [report.summary])]),
    tiles,
    hasCauses && html("h3", {}, ["Causes"]),
    hasCauses && causeTable.show([
      { name: "Where", style: "name", cell: (cause) => html("code", {}, [cause.place]) },
      { name: "What", style: "", cell: (cause) => cause.details },
    ], causes),
    report.troubles.length > 0 && html("h3", {}, ["Nodes to look at"]),
    troubleTable.show([
      { name: "Node", style: "name", cell: ([name]) => name },
      { name: "Why", style: "", cell: ([, why]) => why },
    ], report.troubles),
    Boolean(tiles || hasCauses) && html("h3", {}, [count(scope.onHost.length, "process")]),
    processTable.show([
      { name: "Verdict", style: "", cell: (row) => html("span", { class: `tag ${row.verdict}` }, [row.verdictName]), order: (row) => -Number(positions.get(row)) },
      { name: "Process", style: "name", cell: chooser, order: (row) => row.title },
      { name: "Trend", style: "wide", cell: (row) => sparkline(row.line, row.rate > 0) },
      { name: "Growth", style: "number growing", cell: (row) => rate(row.rate), order: (row) => row.rate },
      { name: "Resident", style: "number", cell: (row) => bytes(row.rss), order: (row) => row.rss },
      { name: "Full in", style: "number wide", cell: (row) => row.timeLeft },
      { name: "Where", style: "name wide", cell: (row) => row.isSuspect && html("code", {}, [row.findings[0]?.place ?? ""]) },
    ], scope.onHost),
  ]);
  if (focused) document.getElementById(focused)?.focus({ preventScroll: true });
}
