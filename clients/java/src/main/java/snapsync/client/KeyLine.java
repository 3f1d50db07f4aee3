package snapsync.client;

import static java.nio.charset.StandardCharsets.UTF_8;

import java.io.IOException;
import java.util.Arrays;
import java.util.zip.CRC32;
import java.util.zip.CRC32C;
import java.util.zip.Checksum;

/** A line of the exact form <code>{"key":KEY,"value":VALUE}</code>, with its line feed. */
record KeyLine(String key, byte[] bytes, int valueStart) {
    private static final byte[] BEFORE_KEY = "{\"key\":\"".getBytes(UTF_8);
    private static final byte[] AFTER_KEY = "\",\"value\":".getBytes(UTF_8);
    private static final byte[] AFTER_VALUE = "}\n".getBytes(UTF_8);
    private static final byte[] NULL = "null".getBytes(UTF_8);

    static boolean isKeyLine(byte[] line) {
        return hasAt(line, 0, BEFORE_KEY);
    }

    /** Finds the key and the value in a key line, without parsing the value. */
    static KeyLine parse(byte[] line) throws IOException {
        int keyStart = BEFORE_KEY.length;
        int keyEnd = keyStart;
        boolean hasEscapes = false;
        while (keyEnd < line.length && line[keyEnd] != '"') {
            if (line[keyEnd] == '\\') {
                hasEscapes = true;
                keyEnd++;
            }
            keyEnd++;
        }
        int valueStart = keyEnd + AFTER_KEY.length;
        int valueEnd = line.length - AFTER_VALUE.length;
        if (valueStart >= valueEnd
                || !hasAt(line, keyEnd, AFTER_KEY)
                || !hasAt(line, valueEnd, AFTER_VALUE)) {
            throw new IOException("a key line is malformed");
        }
        int keyLength = keyEnd - keyStart;
        // Jackson needs the quotes around the key too.
        String key = hasEscapes
                ? Json.MAPPER.readValue(line, keyStart - 1, keyLength + 2, String.class)
                : new String(line, keyStart, keyLength, UTF_8);
        return new KeyLine(key, line, valueStart);
    }

    boolean isDelete() {
        return valueLength() == NULL.length && hasAt(bytes, valueStart, NULL);
    }

    String value() {
        return new String(bytes, valueStart, valueLength(), UTF_8);
    }

    /** Returns a 64-bit hash of the value, made of two checksums that the CPU computes quickly. */
    long fingerprint() {
        return checksum(new CRC32()) << Integer.SIZE | checksum(new CRC32C());
    }

    private long checksum(Checksum checksum) {
        checksum.update(bytes, valueStart, valueLength());
        return checksum.getValue();
    }

    private int valueLength() {
        return bytes.length - AFTER_VALUE.length - valueStart;
    }

    private static boolean hasAt(byte[] line, int offset, byte[] expected) {
        int end = offset + expected.length;
        return end <= line.length && Arrays.equals(line, offset, end, expected, 0, expected.length);
    }
}
