// Uses ./report.html as a person would, and compares it with ./report.json. Arguments: a case, and the folder of the
// Node modules. With SCREENSHOTS set to a folder, it leaves pictures there.
import assert from "node:assert/strict";
import { existsSync, readFileSync } from "node:fs";
import { createRequire } from "node:module";
import { delimiter, join, resolve } from "node:path";
import { pathToFileURL } from "node:url";

const [name, modules] = process.argv.slice(2);
const { chromium } = createRequire(import.meta.url)(join(modules, "playwright-core"));
const json = JSON.parse(readFileSync("report.json", "utf8"));
const url = pathToFileURL(resolve("report.html")).href;

const browser = await chromium.launch({
  executablePath: process.env.PATH.split(delimiter).map((folder) => join(folder, "chromium")).find(existsSync),
  args: ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update", "--disable-sync"],
});
const page = await browser.newPage({ viewport: { width: 1280, height: 900 }, offline: true });
const problems = [];
page.on("console", (message) => problems.push(`console: ${message.text()}`));
page.on("pageerror", (error) => problems.push(`error: ${error}`));
page.on("dialog", (dialog) => problems.push(`dialog: ${dialog.message()}`));
page.on("request", (request) => request.url() === url || problems.push(`request: ${request.url()}`));

const text = (selector) => page.locator(selector).first().innerText();
const cell = (label) => page.locator("#flame .cell", { hasText: label }).first();
const width = async (locator) => (await locator.boundingBox()).width;
const places = () => page.locator("#finding tbody .name code").allInnerTexts();
const total = async () => Number((await page.locator("#total").getAttribute("title")).replaceAll(",", ""));
const sum = (items, field) => items.reduce((all, item) => all + item[field], 0);
const focused = () => page.evaluate(() => document.activeElement.id);

async function search(words) {
  await page.keyboard.press("/");
  await page.keyboard.type(words);
  await page.locator("#total", { hasText: "found" }).waitFor();
}

async function checkTotals(processes) {
  const sites = processes.flatMap((found) => found.sites);
  const expected = [sum(processes, "page_faults"), ...["count", "resident_bytes", "retained_bytes"].map((field) => sum(sites, field))];
  for (const [index, amount] of expected.entries()) {
    await page.selectOption("#weight", { index: 3 - index });
    assert.equal(await total(), amount);
  }
}

const cases = {
  async process() {
    assert.match(await text("main section"), /^LEAK workers \(pid \d+\)[^]*workers\.c:\d+ in take_order/);
    assert.ok(await width(page.locator('#chart [data-part="live heap"]')) > 500);
    assert.match(await page.locator("#chart text.limit").textContent(), /(limit|memory): \d/);
    await checkTotals(json.processes);

    const before = await width(cell("fill_table"));
    await cell("fill_table").click();
    assert.ok(before < 400 && await width(cell("fill_table")) > 1100 && await cell("take_order").count() === 0);
    await cell("all").click();
    assert.equal(await width(cell("fill_table")), before);

    assert.deepEqual((await places()).slice(0, 2).map((place) => place.split(" ").pop()), ["take_order", "write_log"]);
    assert.equal(await page.locator("#finding tbody tr").count(), await page.locator("#finding .spark").count());
    await page.click("#finding-Retained");
    assert.doesNotMatch((await places())[1], /write_log/);
    await page.click("#finding-Retained");
    assert.doesNotMatch((await places())[0], /take_order/);

    const logger = json.processes[0].threads.find((thread) => thread.name === "logger");
    await page.selectOption("#thread", `logger (thread ${logger.tid})`);
    assert.equal(await total(), logger.retained_bytes);
    assert.equal(await cell("take_order").count(), 0);
    await page.selectOption("#thread", "");
    await page.selectOption("#split", "by thread");
    assert.ok(await width(cell("orders (thread")) > 500);

    await page.goto("about:blank");
    await page.goto(url);
    await search("WRITE_LOG");
    assert.ok((await places()).every((place) => place.includes("write_log")) && (await places()).length > 0);
    assert.match(await text("#flame .match"), /^(write_log|$)/);

    // From here on, the keyboard alone.
    await page.keyboard.press("Escape");
    await page.locator("#total", { hasNotText: "found" }).waitFor();
    const tabTo = async (id) => {
      for (let presses = 0; await focused() !== id; presses++) {
        assert.ok(presses < 50, `Tab never reaches ${id}`);
        await page.keyboard.press("Tab");
      }
    };
    await tabTo("chart");
    await page.keyboard.press("ArrowLeft");
    assert.match(await text("#account"), /At \d/);
    await tabTo("finding-Count");
    for (const key of ["Tab", "Enter"]) await page.keyboard.press(key);
    assert.match(await text(".details"), /orders \(thread[^]*take_order/);
    await tabTo("flame");
    for (const key of ["ArrowDown", "ArrowRight", "Enter"]) await page.keyboard.press(key);
    assert.match(await text("#frame"), /main/);
    assert.equal(await cell("take_order").count(), 0);
    await page.keyboard.press("Escape");
    assert.equal(await cell("take_order").count(), 1);

    const background = () => page.evaluate(() => getComputedStyle(document.body).backgroundColor);
    await page.emulateMedia({ colorScheme: "dark" });
    await page.locator("html[data-theme=dark]").waitFor();
    const dark = await background();
    await page.click("#theme");
    assert.notEqual(await background(), dark);
  },

  async cluster() {
    assert.match(await text("#warning"), /incomplete/);
    assert.match(await text("#troubles"), /node3\s+MISSING/);
    assert.match(await text("#causes"), /take_order/);
    assert.equal(await page.locator("#processes tbody tr").count(), 2);
    await checkTotals(json.processes);
    await page.check("#sum");
    assert.match(await text("#charted"), /2 processes/);

    await page.locator("#hosts button", { hasText: "node2" }).click();
    assert.match(await text("h1"), /fixedworkers \(pid \d+ on node2\)/);
    await checkTotals(json.processes.filter((found) => found.host === "node2"));
    await page.selectOption("#host", "");
    await page.locator("#processes button", { hasText: "on node1" }).click();
    await checkTotals(json.processes.filter((found) => found.host === "node1"));
  },

  async peak() {
    assert.match(await text("#verdict"), /at its peak[^]*in spike/);
    assert.match((await places())[0], /in spike/);
    assert.ok(await width(cell("spike")) > 1100 && await total() >= 64 << 20);
    await checkTotals(json.processes);
  },

  async large() {
    await checkTotals(json.processes);
    await search("leaf_0123");
    assert.deepEqual(new Set((await places()).map((place) => place.split(" ").pop())), new Set(["leaf_0123"]));
    await cell("outer_11").click();
    assert.ok(await width(cell("outer_11")) > 1100);
  },

  async names() {
    await page.locator("#finding button[aria-expanded]").first().click();
    await page.selectOption("#split", "by thread");
    const all = await text("main");
    assert.ok(all.includes(`<b>"';\\n\\u{1b}[2J`) && all.includes("</script><i>"), all);
    assert.equal(await page.locator("b, i, img").count(), 0);
    await checkTotals(json.processes);
  },
};

try {
  await page.goto(url);
  await page.locator("#flame .cell").first().waitFor();
  const painted = await page.evaluate(() => new Promise((done) => requestAnimationFrame(() => done(performance.now()))));
  console.log(`${json.processes.flatMap((found) => found.sites).length} sites were drawn after ${Math.round(painted)} ms`);
  for (const colorScheme of process.env.SCREENSHOTS ? ["dark", "light"] : []) {
    await page.emulateMedia({ colorScheme });
    await page.locator(`html[data-theme=${colorScheme}]`).waitFor();
    await page.screenshot({ path: join(process.env.SCREENSHOTS, `${name}-${colorScheme}.png`), fullPage: true });
  }
  await cases[name]?.();
  assert.deepEqual(problems, []);
} finally {
  console.log(problems.join("\n"));
  await browser.close();
}
