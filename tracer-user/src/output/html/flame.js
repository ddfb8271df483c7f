// The flame graph. A frame's callees are worked out only when it is wide enough to draw.
import { byId, bytes, count, html, input, percent, replace, select } from "./dom.js";
import { report, stackAt } from "./model.js";

/**
 * @typedef {{text: string, detail: string, style: string}} Label
 * @typedef {{path: Label[], amount: number}} Tower
 * @typedef {{
 *   label: Label, amount: number, depth: number, parent: Box?, towers: Tower[], children?: Box[], cell?: HTMLElement,
 * }} Box
 */

export const WEIGHT = { retained: 0, resident: 1, count: 2, faults: 3, peak: 4 };
const ROW_PIXELS = 22;
const NARROWEST_PIXELS = 2;
const NARROWEST_WITH_TEXT = 28;
const HAIRLINE_ROWS = 3;

/** @type {Box} */
const NO_BOX = { label: { text: "", detail: "", style: "" }, amount: 0, depth: 0, parent: null, towers: [] };
/** `boxes` are those that are drawn, each row from the left. */
const flame = { root: NO_BOX, zoomed: NO_BOX, current: NO_BOX, boxes: /** @type {Box[]} */ ([]) };

/** @param {number} amount */
function weighed(amount) {
  const weight = select("weight").selectedIndex;
  return weight === WEIGHT.count ? count(amount, "item") : weight === WEIGHT.faults ? count(amount, "fault") : bytes(amount);
}

/** @param {Box} box */
function childrenOf(box) {
  if (box.children) return box.children;
  /** @type {Map<Label, Box>} */
  const children = new Map();
  for (const tower of box.towers) {
    const label = tower.path[box.depth];
    if (!label) continue;
    let child = children.get(label);
    if (!child) children.set(label, (child = { label, amount: 0, depth: box.depth + 1, parent: box, towers: [] }));
    child.amount += tower.amount;
    child.towers.push(tower);
  }
  return (box.children = [...children.values()].sort((a, b) => b.amount - a.amount));
}

/** @param {Box} box */
function describe(box) {
  byId("frame").textContent = flame.root.amount === 0 ? "" :
    `${weighed(box.amount)} (${percent(box.amount, flame.root.amount)})  ${box.label.detail}`;
}

/** @param {Box} box */
function moveTo(box) {
  flame.current.cell?.classList.remove("current");
  flame.current = box;
  box.cell?.classList.add("current");
  describe(box);
}

/** @param {Box} zoomed */
export function drawFlame(zoomed = flame.zoomed) {
  const [container, width] = [byId("flame"), byId("flame").clientWidth];
  flame.boxes.forEach((box) => delete box.cell);
  Object.assign(flame, { zoomed, boxes: [] });
  const draw = (/** @type {Box} */ box, /** @type {number} */ left, /** @type {number} */ pixels, style = "") => {
    const place = `left:${left}px;top:${box.depth * ROW_PIXELS}px;width:${pixels - 1}px`;
    const attributes = { class: `cell ${box.label.style} ${style}`, style: place, "data-box": flame.boxes.length };
    box.cell = html("div", attributes, [pixels >= NARROWEST_WITH_TEXT && box.label.text]);
    flame.boxes.push(box);
  };
  for (let outer = zoomed.parent; outer; outer = outer.parent) draw(outer, 0, width, "outer");
  const waiting = zoomed.amount > 0 ? [{ box: zoomed, left: 0 }] : [];
  let deepest = zoomed.depth;
  for (const { box, left } of waiting) {
    const own = (box.amount / zoomed.amount) * width;
    // Rows of hairlines alone would only make the page long.
    if (box.depth > deepest + HAIRLINE_ROWS) break;
    if (own >= NARROWEST_WITH_TEXT) deepest = box.depth;
    draw(box, left, own);
    let next = left;
    for (const child of childrenOf(box)) {
      const pixels = (child.amount / zoomed.amount) * width;
      if (pixels < NARROWEST_PIXELS) break;
      waiting.push({ box: child, left: next });
      next += pixels;
    }
  }
  const cells = flame.boxes.map((box) => box.cell ?? null);
  replace(container, cells.length ? cells : [html("p", { class: "quiet" }, ["No stack has this weight here."])]);
  container.style.height = `${((flame.boxes[flame.boxes.length - 1]?.depth ?? 0) + 1) * ROW_PIXELS}px`;
  moveTo(flame.current.cell ? flame.current : zoomed);
}

/** The user's own frames are told apart by their lines, and others by their functions. @param {import("./model.js").Scope} scope */
function frameLabels(scope) {
  /** @type {Map<string, Label>} */
  const labels = new Map();
  return report.frames.map(({ name, short, place, path, owner }, position) => {
    const hasLine = owner === "own" && /:\d+$/.test(place);
    const style = scope.isMatch[position] ? `${owner} match` : owner;
    const detail = `${name}  ${path}${hasLine ? place.slice(place.lastIndexOf(":")) : ""}`;
    const label = labels.get(style + detail) ?? { text: hasLine ? `${short} ${place}` : short, detail, style };
    labels.set(style + detail, label);
    return label;
  });
}

/** @param {import("./model.js").Scope} scope */
export function showFlame(scope) {
  const [weight, split] = [select("weight").selectedIndex, select("split").selectedIndex];
  const [folds, inverts] = [input("fold").checked, input("invert").checked];
  const labels = frameLabels(scope);
  const mark = (/** @type {string} */ text) => ({ text, detail: text, style: "mark" });
  /** @type {Box} */
  const root = { label: mark("all"), amount: 0, depth: 0, parent: null, towers: [] };
  let found = 0;
  for (const process of scope.processes) {
    const [title, threads] = [mark(process.title), process.threads.map(mark)];
    for (const [node, thread, , amounts] of scope.shares(process, weight === WEIGHT.peak)) {
      const amount = amounts[weight === WEIGHT.peak ? WEIGHT.resident : weight];
      if (amount === 0) continue;
      const frames = (folds ? scope.fold(stackAt(node)) : stackAt(node)).map((frame) => labels[frame]);
      root.towers.push({ path: [title, threads[thread]].slice(0, split).concat(inverts ? frames : frames.reverse()), amount });
      root.amount += amount;
      found += scope.hasMatch[node] * amount;
    }
  }
  const ofAll = scope.search ? `found ${weighed(found)} (${percent(found, root.amount)}) of ` : "";
  Object.assign(byId("total"), { textContent: ofAll + weighed(root.amount), title: count(root.amount) });
  Object.assign(flame, { root, current: root });
  drawFlame(root);
}

/** @param {string} key @returns {Box | null | undefined} */
function neighbour(key) {
  const { boxes, current } = flame;
  const row = boxes.filter((box) => box.depth === current.depth);
  const place = row.indexOf(current);
  const moves = {
    ArrowUp: current.parent,
    ArrowDown: boxes.find((box) => box.parent === current),
    ArrowLeft: row[place - 1],
    ArrowRight: row[place + 1],
    Home: flame.root,
  };
  return key in moves ? (moves[/** @type {keyof moves} */ (key)] ?? current) : null;
}

export function listenToFlame() {
  const container = byId("flame");
  const boxAt = (/** @type {Event} */ event) => flame.boxes[Number(/** @type {HTMLElement} */ (event.target).dataset.box)];
  container.addEventListener("pointerover", (event) => {
    const box = boxAt(event);
    describe(box ?? flame.current);
    box?.cell?.setAttribute("title", byId("frame").textContent ?? "");
  });
  container.addEventListener("pointerleave", () => describe(flame.current));
  container.addEventListener("click", (event) => {
    const box = boxAt(event);
    if (!box) return;
    moveTo(box);
    drawFlame(box);
  });
  container.addEventListener("keydown", (event) => {
    const next = neighbour(event.key);
    if (next) moveTo(next);
    else if (event.key === "Enter" || event.key === " ") drawFlame(flame.current);
    else if (event.key === "Escape") drawFlame(flame.root);
    else return;
    event.preventDefault();
    flame.current.cell?.scrollIntoView({ block: "nearest" });
  });
}
