// The lines that hold memory, each with its trend, and its stacks on request.
import { Table, button, byId, bytes, count, html, rate, replace, sparkline } from "./dom.js";
import { NOTABLE_BYTES, report, stackAt, stackList } from "./model.js";

/**
 * @typedef {{
 *   process: import("./model.js").Process, finding: import("./model.js").Finding, rank: number,
 *   retained: number, resident: number, items: number, shares: import("./model.js").Share[],
 * }} Row
 */

const STACKS_IN_DETAILS = 5;
const FEWEST_ROWS = 3;

/** @type {Table<Row>} */
const findingTable = new Table("finding", 10);

/** Lines that grow come first, and then the order is each process's own. @param {import("./model.js").Scope} scope */
function findingRows(scope) {
  /** @type {Row[]} */
  const rows = [];
  for (const process of scope.processes) {
    /** @type {Row[]} */
    const own = [];
    for (const share of scope.shares(process)) {
      const [node, , position, [retained, resident, items]] = share;
      if (position < 0 || (scope.search && !scope.hasMatch[node])) continue;
      const finding = process.findings[position];
      const row = (own[position] ??= { process, finding, rank: position, retained: 0, resident: 0, items: 0, shares: [] });
      row.retained += retained;
      row.resident += resident;
      row.items += items;
      row.shares.push(share);
    }
    own.forEach((row) => rows.push(row));
  }
  const urgency = (/** @type {Row} */ row) => (row.process.isSuspect ? (row.rank === 0 ? 2 : Number(row.finding.rate > 0)) : 0);
  if (scope.processes.length > 1) rows.sort((a, b) => urgency(b) - urgency(a) || b.finding.rate - a.finding.rate || b.resident - a.resident);
  rows.forEach((row, rank) => (row.rank = rank + 1));
  return rows;
}

/** @param {Row} row @param {import("./model.js").Scope} scope */
function details({ process, finding, shares }, scope) {
  const largest = [...shares].sort((a, b) => b[3][0] - a[3][0]).slice(0, STACKS_IN_DETAILS);
  const stack = (/** @type {import("./model.js").Share} */ [node, thread, , [retained]]) => {
    const [whole, folded] = [stackAt(node), scope.fold(stackAt(node))];
    const list = html("div", {}, [stackList(folded)]);
    const unfold = button({}, [`Show all ${whole.length} frames`], (self) => {
      const isFolded = self.textContent?.startsWith("Show");
      replace(list, [stackList(isFolded ? whole : folded)]);
      self.textContent = isFolded ? "Fold libraries" : `Show all ${whole.length} frames`;
    });
    return html("div", {}, [html("h3", {}, [`${bytes(retained)} in ${process.threads[thread]}`]), list, folded.length < whole.length && unfold]);
  };
  return html("tr", { class: "details" }, [html("td", { colspan: 9 }, [
    html("p", {}, [finding.figures]),
    finding.caveat && html("p", { class: "quiet" }, [`Note: ${finding.caveat}.`]),
    ...largest.map(stack),
    shares.length > largest.length && html("h3", { class: "quiet" }, [`and ${count(shares.length - largest.length, "smaller stack")}`]),
  ])]);
}

/** @param {import("./model.js").Scope} scope */
export function showFindings(scope) {
  const rows = findingRows(scope);
  const opener = (/** @type {Row} */ row) =>
    button({ class: "plain", "aria-expanded": "false" }, [html("code", {}, [row.finding.place]), html("span", { class: "quiet" }, [row.finding.distinction])], (self) => {
      const [line, isOpen] = [self.closest("tr"), self.getAttribute("aria-expanded") === "true"];
      self.setAttribute("aria-expanded", String(!isOpen));
      if (isOpen) line?.nextElementSibling?.remove();
      else line?.after(details(row, scope));
    });
  const about = (/** @type {Row} */ row) => (row.finding.estimated ? "~" : "");
  /** @type {import("./dom.js").Column<Row>[]} */
  const columns = [
    { name: "#", style: "quiet", cell: (row) => String(row.rank), order: (row) => -row.rank },
    { name: "Where", style: "name", cell: opener, order: (row) => row.finding.place },
    { name: "Process", style: "name quiet wide", cell: (row) => row.process.title, order: (row) => row.process.title },
    { name: "Trend", style: "wide", cell: (row) => sparkline(row.finding.line, row.finding.rate > 0) },
    { name: "Growth", style: "number growing", cell: (row) => rate(row.finding.rate), order: (row) => row.finding.rate },
    { name: "Retained", style: "number", cell: (row) => about(row) + bytes(row.retained), order: (row) => row.retained },
    { name: "Resident", style: "number wide", cell: (row) => about(row) + bytes(row.resident), order: (row) => row.resident },
    { name: "Count", style: "number wide", cell: (row) => (row.items ? about(row) + count(row.items) : ""), order: (row) => row.items },
  ];
  const isNarrowed = scope.thread || scope.search;
  const caution = isNarrowed && rows.length ? ". The trend and the growth are those of the whole line." : "";
  const when = scope.processes[0]?.hasLetGo ? ", at the peak for a process that freed its memory as it ended" : "";
  byId("found").textContent = count(rows.length, "line") + when + caution;
  const least = Math.max(NOTABLE_BYTES, rows.reduce((sum, row) => sum + row.resident, 0) / 200);
  const notable = rows.filter((row) => row.finding.rate > 0 || row.resident >= least).length;
  findingTable.shown = Math.min(Math.max(notable, FEWEST_ROWS), findingTable.firstRows);
  findingTable.show(columns.filter(({ name }) => name !== "Process" || report.processes.length > 1), rows);
  const nothing = isNarrowed ? "Nothing matches the filters." : (scope.processes[0]?.noSites ?? "");
  replace(byId("rows"), [rows.length ? findingTable.element : html("p", { class: "quiet" }, [nothing])]);
}
