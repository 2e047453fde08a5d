// Runs this many rounds. `chain1` calls `chain2`, and so on, and those are so short that
// many samples fall into their prologues and epilogues. The rest goes through V8's builtins, regular
// expressions, and C++ that calls back.
const zlib = require("zlib");

function chain4(n) { return n + 1; }
function chain3(n) { return chain4(n) + chain4(n + 1); }
function chain2(n) { return chain3(n) + chain3(n, 1); }
function chain1(n) { return chain2(n) + chain2(n + 1); }
function chain0() {
  let sum = 0;
  for (let i = 0; i < 20000; i++) sum ^= chain1(i);
  return sum;
}

function matching() {
  const text = "abc foo123@example.com, ".repeat(500);
  return text.match(/(\w+)@(\w+)\.com/g).length + text.replace(/o+\d/g, (it) => it + "!").length;
}

function sorting() {
  const items = Array.from({ length: 1500 }, (_, i) => ({ key: (i * 7919) % 1501, name: "x" + i }));
  return new Map(items.sort((a, b) => a.key - b.key).map((it) => [it.name, it])).size;
}

function converting() {
  const items = Array.from({ length: 300 }, (_, i) => ({ toJSON: () => [i, "s" + i] }));
  return zlib.deflateSync(JSON.stringify(JSON.parse(JSON.stringify(items), (_, it) => it))).length;
}

function interpreting(round) {
  return new Function(`let s = ${round}; for (let i = 0; i < 3000; i++) s += Math.sin(i) + [i].length`)();
}

function* numbers() {
  for (let i = 0; i < 2000; i++) yield i;
}

function throwing() {
  for (const number of numbers()) {
    try {
      if (number % 50 == 0) throw new Error("thrown");
    } catch {}
  }
}

async function main(rounds) {
  console.log("ready");
  for (let round = 0; round < rounds; round++) {
    for (const task of [chain0, matching, sorting, converting, interpreting, throwing]) task(round);
    await null;
  }
}

main(Number(process.argv[2]));
