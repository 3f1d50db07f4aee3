package snapsync.client;

import static java.nio.charset.StandardCharsets.UTF_8;

import java.nio.ByteBuffer;
import java.nio.CharBuffer;
import java.nio.charset.CodingErrorAction;

/** A version that the decoder, an index or the validator has refused. */
record Rejection(long version, String cursor, String reason) {
    private static final int MAX_REASON_BYTES = 300;

    /** Returns as many whole characters of the reason as a node keeps. */
    String shortReason() {
        ByteBuffer bytes = ByteBuffer.allocate(MAX_REASON_BYTES);
        UTF_8.newEncoder()
                .onMalformedInput(CodingErrorAction.REPLACE)
                .encode(CharBuffer.wrap(reason), bytes, true);
        return UTF_8.decode(bytes.flip()).toString();
    }

    @Override
    public String toString() {
        return "rejected version " + version + ": " + reason;
    }
}
