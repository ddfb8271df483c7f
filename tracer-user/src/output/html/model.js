// The report as `data.rs` writes it, and the part of it that the filters leave.
import { byId, html, input, select } from "./dom.js";

/**
 * @typedef {{name: string, short: string, place: string, path: string, owner: "own" | "library" | "runtime" | "mark"}} Frame
 * @typedef {{place: string, distinction: string, figures: string, caveat: string?, estimated: boolean, rate: number, line: string}} Finding
 * @typedef {[node: number, thread: number, finding: number, amounts: number[]]} Share
 * @typedef {{place: string, details: string, verdict: string, processes: number[]}} Cause
 * @typedef {{
 *   title: string, host: string, verdict: string, verdictName: string, explanation: string, ending: string?,
 *   isSuspect: boolean, isOutlier: boolean, rate: number, rss: number, timeLeft: string, line: string,
 *   limit: number?, limitName: string, limitGroup: string?, machine: number,
 *   before: number[], growth: number[], remarks: string[],
 *   advice: string?, notes: string[], timeline: number[][], threads: string[], findings: Finding[],
 *   noSites: string, hasLetGo: boolean, shares: Share[], peakShares: Share[],
 * }} Process
 * @typedef {{
 *   quality: string, isIncomplete: boolean, summary: string, categories: string[], weight: number?, split: number?,
 *   processes: Process[], causes: Cause[], troubles: [string, string][], frames: Frame[], parents: number[],
 *   frameOf: number[],
 * }} Report
 */

/** @type {Report} */
export const report = JSON.parse(byId("data").textContent ?? "");

/** Every program's loader holds a few pages, which are no news. */
export const NOTABLE_BYTES = 64 * 1024;

/** The positions of the frames of a stack, innermost first. @param {number} node */
export function stackAt(node) {
  const frames = [];
  for (let at = node; at >= 0; at = report.parents[at]) frames.push(report.frameOf[at]);
  return frames;
}

/** What the user has chosen. */
export class Scope {
  constructor() {
    const [host, process] = [select("host").value, select("process").value];
    this.onHost = report.processes.filter((found) => !host || found.host === host);
    this.processes = process ? [report.processes[Number(process)]] : this.onHost;
    this.thread = select("thread").value;
    this.search = input("search").value.trim().toLowerCase();
    const has = (/** @type {Frame} */ { name, place, path }) => `${name}\n${place}\n${path}`.toLowerCase().includes(this.search);
    /** For each frame, and for each stack, whether the search finds it. A node comes after its caller. */
    this.isMatch = report.frames.map((frame) => this.search !== "" && has(frame));
    this.hasMatch = new Uint8Array(report.parents.length);
    report.parents.forEach((parent, node) => {
      this.hasMatch[node] = this.isMatch[report.frameOf[node]] || (parent >= 0 && this.hasMatch[parent]) ? 1 : 0;
    });
  }

  /** By default, those that its findings are made from. @param {Process} process */
  shares(process, isAtPeak = process.hasLetGo) {
    const shares = isAtPeak ? process.peakShares : process.shares;
    const thread = process.threads.indexOf(this.thread);
    return this.thread ? shares.filter((share) => share[1] === thread) : shares;
  }

  /**
   * Leaves the innermost frame, the user's own, the library function that each of those calls, and what is found.
   * @param {number[]} stack
   */
  fold(stack) {
    const hasOwn = stack.some((frame) => report.frames[frame].owner === "own");
    if (!hasOwn && stack.every((frame) => report.frames[frame].owner !== "library")) return stack;
    const kept = [];
    let isCalledByOwn = false;
    for (let index = stack.length - 1; index >= 0; index--) {
      const { owner } = report.frames[stack[index]];
      const isEntry = owner === "library" && (isCalledByOwn || !hasOwn);
      if (owner === "own" || owner === "mark" || isEntry || index === 0 || this.isMatch[stack[index]]) kept.push(stack[index]);
      if (owner !== "runtime") isCalledByOwn = owner === "own";
    }
    return kept.reverse();
  }
}

/** @param {number[]} stack */
export function stackList(stack) {
  const line = (/** @type {Frame} */ { name, short, place, path, owner }) =>
    html("li", { class: owner }, [html("span", { title: name }, [short]), html("span", { title: path }, [place])]);
  return html("ol", { class: "stack" }, stack.map((frame) => line(report.frames[frame])));
}
