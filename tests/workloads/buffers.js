// Keeps buffers, which Node takes from malloc.
const kept = [];

function keepBuffer() {
  kept.push(Buffer.alloc(100_000, 1)); // LINE buffer
}

process.stdin.once("data", async () => {
  for (let turn = 0; turn < 200; turn++) {
    keepBuffer();
    await new Promise((resolve) => setTimeout(resolve, 5));
  }
  console.log("done");
});
// V8 buffers its jitdump, and only more code pushes the entry of keepBuffer out.
keepBuffer();
for (let turn = 0; turn < 4000; turn++) new Function(`return ${turn}`)();
console.log("ready");
