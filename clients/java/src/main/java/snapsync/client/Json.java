package snapsync.client;

import com.fasterxml.jackson.databind.JsonNode;
import com.fasterxml.jackson.databind.ObjectMapper;
import java.io.IOException;

/** Parses the protocol's own JSON. Records go to the caller's decoder instead. */
final class Json {
    static final ObjectMapper MAPPER = new ObjectMapper();

    private Json() {
    }

    /** Returns a node without fields if the text is not JSON, so the caller needs one check. */
    static JsonNode parseOrMissing(byte[] text) {
        try {
            return MAPPER.readTree(text);
        } catch (IOException notJson) {
            return MAPPER.missingNode();
        }
    }
}
