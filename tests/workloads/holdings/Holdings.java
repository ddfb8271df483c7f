// Keeps 8 MiB in each of several ways, with a type of array for each, and drops as much in another.
import java.util.ArrayList;
import java.util.List;
import java.util.concurrent.CountDownLatch;

public class Holdings {
    static final int PARTS = 64;
    static final List<Object> KEPT = new ArrayList<>();

    public static class Dropped {
        static final char[] TABLE = new char[64 << 10];
    }

    public static class Instantiated {
        static final float[] TABLE = new float[32 << 10];
    }

    static class Plugin extends ClassLoader {
        Object load(String name) throws Exception {
            byte[] code = Holdings.class.getResourceAsStream(name + ".class").readAllBytes();
            return defineClass(name, code, 0, code.length).getConstructor().newInstance();
        }
    }

    static void park(CountDownLatch started) {
        double[] buffer = new double[16 << 10];
        started.countDown();
        try {
            Thread.sleep(3_600_000);
        } catch (InterruptedException stop) {
            KEPT.add(buffer);
        }
    }

    public static void main(String[] arguments) throws Exception {
        System.out.println("ready");
        System.in.read();
        for (int part = 0; part < PARTS; part++) new Plugin().load("Holdings$Dropped");
        for (int part = 0; part < PARTS; part++) KEPT.add(new Plugin().load("Holdings$Instantiated"));
        CountDownLatch started = new CountDownLatch(PARTS);
        for (int part = 0; part < PARTS; part++) KEPT.add(Thread.startVirtualThread(() -> park(started)));
        started.await();
        System.out.println("done");
        System.in.readAllBytes();
    }
}
