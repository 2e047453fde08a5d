import java.io.ByteArrayOutputStream;
import java.io.InputStream;
import java.lang.management.ManagementFactory;
import java.lang.management.ThreadMXBean;
import java.lang.reflect.Method;
import java.nio.charset.StandardCharsets;
import java.security.MessageDigest;
import java.util.Arrays;
import java.util.HashMap;
import java.util.Map;
import java.util.function.LongUnaryOperator;
import java.util.zip.Deflater;

/**
 * Runs through each kind of frame that HotSpot has, for some seconds of CPU time each. Every
 * situation has a thread and a method of its name.
 */
public class Situations {
    static final ThreadMXBean CLOCK = ManagementFactory.getThreadMXBean();

    public static volatile long sink;

    /** Short calls, whose time goes to prologues, epilogues and the stubs of virtual calls. */
    static void calls() {
        long value = fibonacci(15);
        for (int i = 0; i < 1000; i++) value = OPERATORS[i & 3].applyAsLong(value);
        sink = value;
    }

    static final LongUnaryOperator[] OPERATORS = {x -> x + 1, x -> x * 3, x -> x ^ 5, x -> x >> 1};

    static long fibonacci(int n) {
        return n < 2 ? n : fibonacci(n - 1) + fibonacci(n - 2);
    }

    static final byte[] TEXT = Arrays.toString(new int[3000]).getBytes(StandardCharsets.UTF_8);

    /** Native code, through JNI. */
    static void compress() {
        Deflater deflater = new Deflater();
        deflater.setInput(TEXT);
        deflater.finish();
        sink = deflater.deflate(new byte[1000]);
        deflater.end();
    }

    /** The JVM's own assembly routines. */
    static void routines() throws Exception {
        byte[] copy = new byte[TEXT.length];
        for (int i = 0; i < 20; i++) System.arraycopy(TEXT, i, copy, 0, TEXT.length - i);
        sink = MessageDigest.getInstance("SHA-256").digest(copy)[0];
        for (int i = 0; i < 100; i++) sink += (long) Math.pow(Math.sin(sink), 1.5);
    }

    static void collections() {
        Map<String, Integer> counts = new HashMap<>();
        for (int i = 0; i < 1000; i++) counts.merge("key" + i % 300, 1, Integer::sum);
        sink = counts.size();
    }

    /** Calls into the JVM, and frames that an exception takes down. */
    static void exceptions() {
        try {
            fail(12);
        } catch (IllegalStateException expected) {
            sink++;
        }
    }

    static void fail(int depth) {
        if (depth == 0) throw new IllegalStateException();
        fail(depth - 1);
    }

    public static class PluginA {
        public static void runA() {
            for (int i = 0; i < 2_000_000; i++) sink++;
        }
    }

    /** Classes that differ only in their names take turns at the same addresses. */
    static void unloading() throws Exception {
        loadsB();
        System.gc();
        loadsC();
        System.gc();
    }

    static void loadsB() throws Exception {
        plugin("B").invoke(null);
    }

    static void loadsC() throws Exception {
        plugin("C").invoke(null);
    }

    static Method plugin(String letter) throws Exception {
        ByteArrayOutputStream original = new ByteArrayOutputStream();
        try (InputStream file = Situations.class.getResourceAsStream("Situations$PluginA.class")) {
            file.transferTo(original);
        }
        String text = original.toString("ISO-8859-1");
        text = text.replace("PluginA", "Plugin" + letter).replace("runA", "run" + letter);
        byte[] bytes = text.getBytes(StandardCharsets.ISO_8859_1);
        return new ClassLoader() {
            Class<?> loaded = defineClass(null, bytes, 0, bytes.length);
        }.loaded.getMethod("run" + letter);
    }

    static class Shape {
        int sides() {
            return 0;
        }
    }

    static class Square extends Shape {
        int sides() {
            return 4;
        }
    }

    /** Its compiled frame relies on Shape having no subclass, and is still waiting when one loads. */
    static void deoptimised(long nanos) throws Exception {
        for (int i = 0; i < 200_000; i++) waits(new Shape(), 0);
        Thread.sleep(200);
        waits(new Shape(), nanos);
    }

    static void waits(Shape shape, long nanos) throws Exception {
        sink = shape.sides();
        (nanos > 0 ? SPIN : REST).invoke(null, nanos);
        sink = shape.sides();
    }

    static final Method SPIN = method("spin", long.class), REST = method("rest", long.class);

    static void rest(long nanos) {}

    static void spin(long nanos) throws Exception {
        Class.forName("Situations$Square");
        long end = CLOCK.getCurrentThreadCpuTime() + nanos;
        while (CLOCK.getCurrentThreadCpuTime() < end) fibonacci(20);
    }

    static Method method(String name, Class<?>... parameters) {
        try {
            return Situations.class.getDeclaredMethod(name, parameters);
        } catch (NoSuchMethodException missing) {
            throw new IllegalArgumentException(name);
        }
    }

    static void repeat(String name, long nanos) {
        try {
            if (name.equals("deoptimised")) {
                deoptimised(nanos);
                return;
            }
            Method situation = method(name);
            long end = CLOCK.getCurrentThreadCpuTime() + nanos;
            while (CLOCK.getCurrentThreadCpuTime() < end) situation.invoke(null);
        } catch (Exception failure) {
            failure.printStackTrace();
            System.exit(1);
        }
    }

    public static void main(String[] arguments) throws Exception {
        long nanos = (long) (Double.parseDouble(arguments[0]) * 1e9);
        for (String name : Arrays.copyOfRange(arguments, 1, arguments.length)) {
            Thread thread = new Thread(() -> repeat(name, nanos), name);
            thread.start();
            thread.join();
        }
    }
}
