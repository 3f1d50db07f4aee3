package snapsync.client;

import com.fasterxml.jackson.databind.JsonNode;
import java.io.IOException;
import java.io.InputStream;

/** Reads one answer of the change feed, from a node or from a cache file. */
final class FeedReader {
    private final LineReader lines;
    private final FeedHeader header;
    private long keyLines;

    FeedReader(InputStream input) throws IOException {
        lines = new LineReader(input);
        header = FeedHeader.parse(lines.next());
    }

    FeedHeader header() {
        return header;
    }

    /** Returns the next key line, or null once the answer has proved to be whole. */
    KeyLine next() throws IOException {
        byte[] line = lines.next();
        if (KeyLine.isKeyLine(line)) {
            keyLines++;
            return KeyLine.parse(line);
        }
        JsonNode end = Json.parseOrMissing(line).path("end");
        if (!end.isIntegralNumber()) {
            throw new IOException("a line is neither a key line nor the last line");
        }
        if (end.asLong() != keyLines) {
            throw new IOException("the answer has " + keyLines + " key lines instead of " + end);
        }
        if (!lines.isAtEnd()) {
            throw new IOException("the answer goes on after its last line");
        }
        return null;
    }

    /** Reads the remaining lines, to check that the answer is whole. */
    void skipRest() throws IOException {
        KeyLine line;
        do {
            line = next();
        } while (line != null);
    }
}
