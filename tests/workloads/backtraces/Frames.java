// Takes native memory in many kinds of frame, and prints the VM's own backtrace of each place, as frames.py does.
import java.lang.reflect.Field;
import java.util.LinkedHashSet;
import java.util.Set;
import java.util.stream.IntStream;
import sun.misc.Unsafe;

public class Frames {
    static final Set<String> TOLD = new LinkedHashSet<>();
    static Unsafe unsafe;

    static long tell(long size) {
        StringBuilder line = new StringBuilder("backtrace " + size);
        StackWalker.getInstance().forEach(frame -> {
            if (!frame.getMethodName().equals("tell")) {
                line.append('|').append(frame.getClassName()).append('.').append(frame.getMethodName());
                line.append('|').append(frame.getLineNumber());
            }
        });
        TOLD.add(line.toString());
        return size;
    }

    static long plain(long size) {
        return unsafe.allocateMemory(tell(size));
    }

    static class Table {
        Table() {
            plain(70016);
        }
    }

    static synchronized long recurse(int depth) {
        return depth == 0 ? plain(70024) : recurse(depth - 1);
    }

    static long inlined(boolean isKept) {
        return unsafe.allocateMemory(isKept ? tell(7000) : 8);
    }

    static void hot(int turn) {
        boolean isKept = turn % 10_000 == 0;
        long block = inlined(isKept);
        if (!isKept) unsafe.freeMemory(block);
    }

    // The same place is run by the interpreter, and then by each compiler's code.
    static void throughEveryTier() {
        for (int turn = 0; turn < 100_000; turn++) hot(turn);
    }

    public static void main(String[] arguments) throws Exception {
        Field field = Unsafe.class.getDeclaredField("theUnsafe");
        field.setAccessible(true);
        unsafe = (Unsafe) field.get(null);
        System.out.println("ready");
        System.in.read();
        plain(70008);
        new Table();
        recurse(100);
        IntStream.range(0, 1).map(number -> number + 1).forEach(number -> plain(70032));
        Thread worker = new Thread(() -> plain(70040));
        worker.start();
        worker.join();
        throughEveryTier();
        TOLD.forEach(System.out::println);
        System.out.println("done");
        System.in.readAllBytes();
    }
}
