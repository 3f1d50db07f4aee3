package snapsync.client;

import com.fasterxml.jackson.databind.JsonNode;
import java.io.IOException;

/** The first line of an answer, which describes the version that the answer leads to. */
record FeedHeader(long version, long records, boolean full, String cursor, Age age) {
    static FeedHeader parse(byte[] line) throws IOException {
        JsonNode json = Json.parseOrMissing(line);
        boolean isValid = json.path("version").isIntegralNumber()
                && json.path("records").isIntegralNumber()
                && json.path("full").isBoolean()
                && json.path("cursor").isTextual()
                && json.path("age_seconds").isNumber();
        if (!isValid) {
            throw new IOException("the first line is not that of a change feed");
        }
        return new FeedHeader(
                json.get("version").asLong(),
                json.get("records").asLong(),
                json.get("full").asBoolean(),
                json.get("cursor").asText(),
                Age.ofSeconds(json.get("age_seconds").asDouble()));
    }

    /** Returns the first line of a full answer for this version, with the age that it has now. */
    String toFullLine() {
        return Json.MAPPER.createObjectNode()
                .put("version", version)
                .put("records", records)
                .put("full", true)
                .put("cursor", cursor)
                .put("age_seconds", age.now().toMillis() / 1000.0)
                + "\n";
    }
}
