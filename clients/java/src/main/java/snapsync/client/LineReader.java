package snapsync.client;

import java.io.EOFException;
import java.io.IOException;
import java.io.InputStream;
import java.util.Arrays;

/** Splits a stream at line feeds. It never returns a line that was cut. */
final class LineReader {
    private static final int INITIAL_BUFFER_BYTES = 16 * 1024;
    private static final int MAX_LINE_BYTES = 256 * 1024 * 1024;

    private final InputStream input;
    private byte[] buffer = new byte[INITIAL_BUFFER_BYTES];
    /** The bytes from {@code start} to {@code end} have been read, but not yet returned. */
    private int start;
    private int end;

    LineReader(InputStream input) {
        this.input = input;
    }

    /** Returns the next line, with its line feed. */
    byte[] next() throws IOException {
        int scanned = 0;
        while (true) {
            for (int index = start + scanned; index < end; index++) {
                if (buffer[index] == '\n') {
                    byte[] line = Arrays.copyOfRange(buffer, start, index + 1);
                    start = index + 1;
                    return line;
                }
            }
            scanned = end - start;
            if (!fill()) {
                throw new EOFException("the answer was cut");
            }
        }
    }

    boolean isAtEnd() throws IOException {
        return start == end && !fill();
    }

    /** Reads more bytes into the buffer. Returns false at the end of the stream. */
    private boolean fill() throws IOException {
        if (start > 0) {
            System.arraycopy(buffer, start, buffer, 0, end - start);
            end -= start;
            start = 0;
        } else if (end == MAX_LINE_BYTES) {
            throw new IOException("a line is longer than 256 MiB");
        } else if (end == buffer.length) {
            buffer = Arrays.copyOf(buffer, buffer.length * 2);
        }
        int count = input.read(buffer, end, buffer.length - end);
        if (count < 0) {
            return false;
        }
        end += count;
        return true;
    }
}
