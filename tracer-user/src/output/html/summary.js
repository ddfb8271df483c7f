// The answer: the verdict on the likeliest process, and the line behind it.
import { byId, html, rate, replace } from "./dom.js";
import { NOTABLE_BYTES, report, stackAt, stackList } from "./model.js";

const FRAMES_IN_SUMMARY = 6;
const JOBS_IN_SUMMARY = 3;

/** @param {import("./model.js").Process} process @param {import("./model.js").Scope} scope */
function cause(process, scope) {
  const [finding] = process.findings;
  const first = (process.hasLetGo ? process.peakShares : process.shares).find((share) => share[2] === 0);
  const isNotable = first && (finding.rate > 0 || first[3][1] >= NOTABLE_BYTES) && (process.verdict !== "stable" || process.hasLetGo);
  if (!first || !(isNotable || process.isSuspect)) return null;
  const heading = process.isSuspect ? "The likeliest cause" : process.hasLetGo ? "The first finding at its peak" : "The first finding";
  return html("div", {}, [
    html("h3", {}, [heading]),
    html("code", { class: "place" }, [finding.place]),
    html("div", {}, [finding.figures]),
    stackList(scope.fold(stackAt(first[0])).slice(0, FRAMES_IN_SUMMARY)),
    finding.caveat && html("div", { class: "quiet" }, [`Note: ${finding.caveat}.`]),
  ]);
}

/** For a job that grows while none of its processes does. @param {import("./model.js").Job} job */
function showJob(job) {
  const answer = html("div", {}, [
    html("h1", {}, [html("span", { class: "badge" }, [job.verdictName]), " ", job.title]),
    html("p", { class: "lead" }, [html("strong", {}, [`${rate(job.rate)}. `]), job.reason]),
    html("p", {}, [job.total]),
  ]);
  byId("verdict").className = job.verdict;
  replace(byId("verdict"), [answer]);
  document.title = `${job.verdictName}: ${job.title} \u00b7 leakbpf`;
}

/** @param {import("./model.js").Scope} scope */
export function showVerdict(scope) {
  const [section, [process]] = [byId("verdict"), scope.processes];
  if (!process) return replace(section, [html("h1", {}, ["No process was seen."])]);
  const jobs = scope.processes.length === report.processes.length ? report.jobs.slice(0, JOBS_IN_SUMMARY) : [];
  const growing = jobs.find((job) => job.isOwnCause);
  if (growing) return showJob(growing);
  const pace = process.rate > 0 && html("strong", {}, [`${rate(process.rate)}. `]);
  const answer = html("div", {}, [
    html("h1", {}, [html("span", { class: "badge" }, [process.verdictName]), " ", process.title]),
    html("p", { class: "lead" }, [pace, process.explanation]),
    process.ending && html("p", {}, [process.ending]),
    process.advice && html("p", {}, [html("strong", {}, ["Advice: "]), process.advice]),
    ...process.notes.map((note) => html("p", { class: "quiet" }, [note])),
    ...jobs.map((job) => html("p", { class: "quiet" }, [`${job.title}: ${job.verdictName}. ${job.total}`])),
  ]);
  section.className = process.verdict;
  replace(section, [answer, cause(process, scope)]);
  document.title = `${process.verdictName}: ${process.title} \u00b7 leakbpf`;
}
