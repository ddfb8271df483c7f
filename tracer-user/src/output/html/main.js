// Wires the filters to the views.
import { listenToChart, showChart } from "./chart.js";
import { showCluster } from "./cluster.js";
import { byId, html, input, replace, select } from "./dom.js";
import { showFindings } from "./findings.js";
import { WEIGHT, drawFlame, listenToFlame, showFlame } from "./flame.js";
import { Scope, report } from "./model.js";
import { showVerdict } from "./summary.js";

const TYPING_PAUSE_MS = 120;

/**
 * A filter with only one choice is hidden.
 * @param {string} id @param {string} all @param {[value: string, name: string][]} choices
 */
function offer(id, all, choices) {
  const [list, chosen] = [select(id), select(id).value];
  replace(list, [["", all], ...choices].map(([value, name]) => html("option", { value }, [name])));
  list.value = choices.length > 1 && choices.some(([value]) => value === chosen) ? chosen : "";
  /** @type {HTMLElement} */ (list.parentElement).hidden = choices.length < 2;
}

/** @param {string[]} names @returns {[string, string][]} */
function distinct(names) {
  return [...new Set(names)].sort((a, b) => a.localeCompare(b, "en", { numeric: true })).map((name) => [name, name]);
}

/** Each filter offers only what those before it leave. */
function narrow() {
  const host = select("host").value;
  const onHost = [...report.processes.entries()].filter(([, process]) => !host || process.host === host);
  offer("process", "all", onHost.map(([position, process]) => [String(position), process.title]));
  offer("thread", "all", distinct(new Scope().processes.flatMap((process) => process.threads)));
  return new Scope();
}

/** @param {boolean} isDark */
function setTheme(isDark) {
  document.documentElement.dataset.theme = isDark ? "dark" : "light";
  byId("theme").textContent = isDark ? "Light theme" : "Dark theme";
}

function start() {
  const darkness = matchMedia("(prefers-color-scheme: dark)");
  setTheme(darkness.matches);
  darkness.addEventListener("change", () => setTheme(darkness.matches));
  byId("theme").addEventListener("click", () => setTheme(document.documentElement.dataset.theme !== "dark"));

  const hosts = distinct(report.processes.map((process) => process.host));
  byId("about").textContent = hosts.length === 1 ? `Memory report from ${hosts[0][0]}` : `Memory report from ${hosts.length} hosts`;
  byId("quality").textContent = report.quality;
  const gaps = report.troubles.length > 0 ? "Some nodes are missing or have gaps; they are listed below." : report.quality;
  Object.assign(byId("warning"), { hidden: !report.isIncomplete, textContent: `This report is incomplete. ${gaps}` });
  offer("host", "all", hosts);
  // A reservation that was never touched would fill a graph of retained bytes.
  select("weight").selectedIndex = report.weight ?? (report.processes[0]?.hasLetGo ? WEIGHT.peak : WEIGHT.resident);
  select("split").selectedIndex = report.split ?? Number(report.processes.length > 1 && hosts.length === 1);
  /** @type {HTMLElement} */ (document.querySelector("main")).hidden = false;

  let scope = narrow();
  const showStacks = () => [showFindings, showFlame].forEach((show) => show(scope));
  const showAll = () => {
    showVerdict(scope);
    showCluster(scope);
    showChart(scope, true);
    showStacks();
  };
  /** @param {string[]} ids @param {() => void} action */
  const onChange = (ids, action) => ids.forEach((id) => byId(id).addEventListener("change", action));
  onChange(["host", "process", "thread"], () => {
    scope = narrow();
    showAll();
  });
  onChange(["sum"], () => showChart(scope, true));
  onChange(["to-limit"], () => showChart(scope, false));
  onChange(["weight", "split", "fold", "invert"], () => showFlame(scope));
  let typing = 0;
  input("search").addEventListener("input", () => {
    clearTimeout(typing);
    typing = setTimeout(() => {
      scope = new Scope();
      showStacks();
    }, TYPING_PAUSE_MS);
  });
  byId("filters").addEventListener("submit", (event) => {
    event.preventDefault();
    byId("findings").scrollIntoView();
  });
  addEventListener("keydown", (event) => {
    if (event.key !== "/" || event.target === input("search")) return;
    event.preventDefault();
    input("search").focus();
  });
  addEventListener("resize", () => {
    showChart(scope, false);
    drawFlame();
  });
  listenToChart();
  listenToFlame();
  showAll();
}

start();
