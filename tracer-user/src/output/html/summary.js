// The answer: the verdict on the likeliest process, and the line behind it.
import { byId, bytes, html, rate, replace } from "./dom.js";
import { stackAt, stackList } from "./model.js";

const FRAMES_IN_SUMMARY = 6;

/** @param {import("./model.js").Process} process @param {import("./model.js").Scope} scope */
function cause(process, scope) {
  const [[holder], [finding]] = [process.peak, process.findings];
  const first = process.shares.find((share) => share[2] === 0);
  const node = holder ? holder[2] : first?.[0];
  if (node === undefined || (process.verdict === "stable" && !holder)) return null;
  const heading = holder ? "The largest holder at its peak" : process.isSuspect ? "The likeliest cause" : "The first finding";
  return html("div", {}, [
    html("h3", {}, [heading]),
    html("code", { class: "place" }, [holder ? holder[0] : finding.place]),
    html("div", {}, [holder ? `${bytes(holder[1])} resident` : finding.figures]),
    stackList(scope.fold(stackAt(node)).slice(0, FRAMES_IN_SUMMARY)),
    !holder && finding.caveat && html("div", { class: "quiet" }, [`Note: ${finding.caveat}.`]),
  ]);
}

/** @param {import("./model.js").Scope} scope */
export function showVerdict(scope) {
  const [section, [process]] = [byId("verdict"), scope.processes];
  if (!process) return replace(section, [html("h1", {}, ["No process was seen."])]);
  const pace = process.rate > 0 && html("strong", {}, [`${rate(process.rate)}. `]);
  const answer = html("div", {}, [
    html("h1", {}, [html("span", { class: "badge" }, [process.verdictName]), " ", process.title]),
    html("p", { class: "lead" }, [pace, process.explanation]),
    process.ending && html("p", {}, [process.ending]),
    process.advice && html("p", {}, [html("strong", {}, ["Advice: "]), process.advice]),
    ...process.notes.map((note) => html("p", { class: "quiet" }, [note])),
  ]);
  section.className = process.verdict;
  replace(section, [answer, cause(process, scope)]);
  document.title = `${process.verdictName}: ${process.title} \u00b7 leakbpf`;
}
