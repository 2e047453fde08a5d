/**
 * Spends 50%, 30% and 20% of its time below three methods, which do the same work a different
 * number of times. The argument is a number of seconds.
 */
public class Shares {
    static long state = 1;

    /** The JIT cannot count this loop, so it keeps a safepoint, which says where it was inlined. */
    static void work(int steps) {
        long value = state;
        for (int i = 0; i < steps; i += value >>> 63) value = value * 0x5851f42d4c957f2dL + 1; // loops
        state = value;
    }

    static void half(int unit) {
        work(5 * unit); // half calls work
    }

    static void third(int unit) {
        work(3 * unit);
    }

    static void fifth(int unit) {
        work(2 * unit);
    }

    static void round(int unit) {
        half(unit); // calls half
        third(unit);
        fifth(unit);
    }

    public static void main(String[] arguments) {
        System.out.println("ready");
        long end = System.nanoTime() + (long) (Double.parseDouble(arguments[0]) * 1e9);
        while (System.nanoTime() < end) {
            for (int i = 0; i < 10; i++) round(300); // calls round
        }
        System.out.println("done");
    }
}
