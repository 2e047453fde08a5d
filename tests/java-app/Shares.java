/**
 * Spends 50%, 30% and 20% of its time below three methods, which do the same work a different
 * number of times. The argument is a number of seconds.
 */
public class Shares {
    static long state = 1;

    static long mix(long value) {
        for (int i = 0; i < 8; i++) value = (value ^ value >>> 29) * 0x9e3779b97f4a7c15L + i;
        return value;
    }

    static void work(int rounds) {
        long value = state;
        for (int i = 0; i < rounds; i++) value = mix(value); // calls mix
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
