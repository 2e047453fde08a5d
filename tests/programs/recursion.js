// Spends the given number of seconds in one recursive function.
function fib(n) {
  return n < 2 ? n : fib(n - 1) + fib(n - 2);
}

const end = Date.now() + 1000 * Number(process.argv[2]);
while (Date.now() < end) fib(27);
