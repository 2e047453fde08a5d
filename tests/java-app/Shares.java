/**
 * Spends 50%, 30% and 20% of its time below three methods, which do the same work a different
 * number of times. The first argument is for how many milliseconds, and a wait for the CPU counts as
 * only one. With a second argument, it first waits for a line.
 */
public class Shares {
    static long state = 1;

    /** The JIT cannot count this loop, so it keeps a safepoint, which says where it was inlined. */
    static void work(int steps) {
        long x = state;
        for (int i = 0; i < steps; i += x >>> 63) x = x * 0x5851f42d4c957f2dL + 1; // loops
        state = x;
    }

    static void half(int unit) {
        work(5 * unit);
    }

    static void third(int unit) {
        work(3 * unit);
    }

    static void fifth(int unit) {
        work(2 * unit);
    }

    static void round(int unit) {
        half(unit);
        third(unit);
        fifth(unit);
    }

    public static void main(String[] arguments) throws Exception {
        System.out.println("ready");
        if (arguments.length > 1) System.in.read();
        long left = Long.parseLong(arguments[0]) * 1_000_000;
        for (long rounds = 1, before = System.nanoTime(); left > 0; rounds++) {
            // Equal rounds could keep in step with the sampling timer.
            round(100 + (int) (state >>> 54));
            if (rounds % 8 > 0) continue;
            long now = System.nanoTime();
            left -= Math.min(now - before, 1_000_000);
            before = now;
            if (rounds % 1024 == 0) System.out.println("working");
        }
    }
}
