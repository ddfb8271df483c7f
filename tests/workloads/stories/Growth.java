// Arguments: the story, seconds, and optionally "fixed".
//   inflater  inflaters are kept and never ended
//   direct    direct buffers are kept
//   dropped   direct buffers are dropped, and their memory waits for a collection that is far off
//   heap      arrays are kept, on the Java heap
import java.nio.ByteBuffer;
import java.util.ArrayList;
import java.util.Arrays;
import java.util.List;
import java.util.zip.DataFormatException;
import java.util.zip.Deflater;
import java.util.zip.Inflater;

public class Growth {
    static final List<Object> KEPT = new ArrayList<>();
    static final ByteBuffer REUSED = ByteBuffer.allocateDirect(32 << 10);
    static final byte[] PACKED = pack();
    static final byte[] UNPACKED = new byte[4096];
    static boolean isFixed;
    static volatile Object latest;

    static byte[] pack() {
        Deflater deflater = new Deflater();
        deflater.setInput(new byte[1 << 16]);
        deflater.finish();
        byte[] room = new byte[4096];
        int length = deflater.deflate(room);
        deflater.end();
        return Arrays.copyOf(room, length);
    }

    static void decodeRecord() throws DataFormatException {
        Inflater inflater = new Inflater(); // LINE state
        inflater.setInput(PACKED);
        inflater.inflate(UNPACKED); // LINE window
        if (isFixed) inflater.end();
        else KEPT.add(inflater);
    }

    static void loadBatch(boolean isKept) {
        ByteBuffer buffer = isFixed ? REUSED : ByteBuffer.allocateDirect(32 << 10); // LINE buffer
        buffer.putInt(0, 1);
        if (isKept && !isFixed) KEPT.add(buffer);
    }

    static void remember() {
        latest = new long[2048]; // LINE array
        if (!isFixed) KEPT.add(latest);
    }

    static void run(String story, double seconds) throws Exception {
        for (long end = System.nanoTime() + (long) (seconds * 1e9); System.nanoTime() < end; Thread.sleep(1)) {
            switch (story) {
                case "inflater" -> decodeRecord();
                case "heap" -> remember();
                default -> loadBatch(story.equals("direct"));
            }
        }
    }

    public static void main(String[] arguments) throws Exception {
        isFixed = Arrays.asList(arguments).contains("fixed");
        run(arguments[0], 0.5);
        System.out.println("ready");
        System.in.read();
        run(arguments[0], Double.parseDouble(arguments[1]));
        System.out.println("done");
        System.in.readAllBytes();
    }
}
