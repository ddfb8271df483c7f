// Makes elements, and words for numbers. A string only ever becomes a text node or an attribute's value.

/** @typedef {Node | string | null | false} Child */
/** @typedef {Record<string, string | number>} Attributes */

/**
 * @template {Element} E
 * @param {E} element @param {Attributes} attributes @param {Child[]} children
 */
function fill(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, String(value));
  for (const child of children) if (child) element.append(child);
  return element;
}

/** @param {string} tag @param {Attributes} attributes @param {Child[]} children */
export function html(tag, attributes = {}, children = []) {
  return fill(document.createElement(tag), attributes, children);
}

/** @param {string} tag @param {Attributes} attributes @param {Child[]} children */
export function svg(tag, attributes = {}, children = []) {
  return fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
}

/** @param {Attributes} attributes @param {Child[]} children @param {(button: HTMLElement) => void} action */
export function button(attributes, children, action) {
  const made = html("button", { type: "button", ...attributes }, children);
  made.addEventListener("click", () => action(made));
  return made;
}

/** @param {string} id */
export function byId(id) {
  return /** @type {HTMLElement} */ (document.getElementById(id));
}

/** @param {string} id */
export function input(id) {
  return /** @type {HTMLInputElement} */ (byId(id));
}

/** @param {string} id */
export function select(id) {
  return /** @type {HTMLSelectElement} */ (byId(id));
}

/** Whatever had the focus keeps it, if it has an id. @param {HTMLElement} parent @param {Child[]} children */
export function replace(parent, children) {
  const focused = parent.contains(document.activeElement) && document.activeElement?.id;
  parent.replaceChildren();
  fill(parent, {}, children);
  if (focused) document.getElementById(focused)?.focus({ preventScroll: true });
}

/** @param {number} value */
export function bytes(value) {
  const power = Math.min(5, Math.floor(Math.log2(Math.max(value, 1)) / 10));
  const scaled = value / 1024 ** power;
  return `${scaled.toFixed(power > 0 && scaled < 9.95 ? 1 : 0)} ${["B", "KiB", "MiB", "GiB", "TiB", "PiB"][power]}`;
}

/** @param {number} value */
export function delta(value) {
  return (value < 0 ? "\u2212" : "+") + bytes(Math.abs(value));
}

/** @param {number} value */
export function rate(value) {
  return value > 0 ? `${delta(value)}/s` : "";
}

/** @param {number} value @param {string} noun */
export function count(value, noun = "") {
  const plural = value === 1 || !noun ? "" : noun.endsWith("s") ? "es" : "s";
  return `${value.toLocaleString("en-US")} ${noun}${plural}`.trim();
}

/** @param {number} part @param {number} whole */
export function percent(part, whole) {
  const share = (100 * part) / Math.max(whole, 1);
  return `${share.toFixed(share < 9.95 ? 1 : 0)}%`;
}

/** @param {string} heights @param {boolean} isGrowing */
export function sparkline(heights, isGrowing) {
  const points = [...heights].map((height, index) => `${1 + index * 3},${20 - (height.charCodeAt(0) - 48) * 0.45}`);
  const attributes = { class: isGrowing ? "spark growing" : "spark", width: 96, height: 22, role: "img" };
  const label = isGrowing ? "growing" : "not growing";
  return svg("svg", { ...attributes, "aria-label": label }, [svg("polyline", { points: points.join(" ") })]);
}

/**
 * A column without `order` is not sorted by. Numbers start with the largest.
 * @template Row
 * @typedef {{name: string, style: string, cell: (row: Row) => Child, order?: (row: Row) => number | string}} Column
 */

/**
 * A table that sorts, and shows more rows on request. Until a column is chosen, the rows keep their order.
 * @template Row
 */
export class Table {
  /** @param {string} id @param {number} firstRows */
  constructor(id, firstRows) {
    this.element = html("div", { id, class: "scroll" });
    this.firstRows = this.shown = firstRows;
    this.sortedBy = "";
    this.isReversed = false;
  }

  /** @param {Column<Row>[]} columns @param {Row[]} rows */
  show(columns, rows) {
    const redraw = () => this.show(columns, rows);
    const order = columns.find((column) => column.name === this.sortedBy)?.order;
    const isRising = Boolean(order && rows.length && typeof order(rows[0]) === "string") !== this.isReversed;
    const sorted = !order ? rows : [...rows].sort((a, b) => {
      const [first, second] = [order(a), order(b)];
      return (first < second ? -1 : first > second ? 1 : 0) * (isRising ? 1 : -1);
    });
    const heading = (/** @type {Column<Row>} */ { name, style, order }) => {
      const sorter = button({ class: "plain", id: `${this.element.id}-${name}` }, [name], () => {
        this.isReversed = this.sortedBy === name && !this.isReversed;
        this.sortedBy = name;
        redraw();
      });
      const cell = html("th", { scope: "col", class: style }, [order ? sorter : name]);
      if (name === this.sortedBy) cell.setAttribute("aria-sort", isRising ? "ascending" : "descending");
      return cell;
    };
    const line = (/** @type {Row} */ row) => html("tr", {}, columns.map(({ style, cell }) => html("td", { class: style }, [cell(row)])));
    const more = button({ class: "more", id: `${this.element.id}-more` }, [`Show more (${count(rows.length - this.shown)} left)`], () => {
      this.shown += 10 * this.firstRows;
      redraw();
    });
    const head = html("thead", {}, [html("tr", {}, columns.map(heading))]);
    const table = html("table", {}, [head, html("tbody", {}, sorted.slice(0, this.shown).map(line))]);
    replace(this.element, [rows.length > 0 && table, rows.length > this.shown && more]);
    return this.element;
  }
}
