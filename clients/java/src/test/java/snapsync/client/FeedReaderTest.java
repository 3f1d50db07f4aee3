package snapsync.client;

import static java.nio.charset.StandardCharsets.UTF_8;
import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertThrows;

import java.io.ByteArrayInputStream;
import java.io.IOException;
import java.util.Arrays;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import org.junit.jupiter.api.Test;

class FeedReaderTest {
    private static final String ANSWER = """
            {"version":3,"records":2,"full":false,"cursor":"c","age_seconds":1,"later":[1]}
            {"key":"","value":{"price":39.00}}
            {"key":"\\",\\"value\\":😀\\\\","value":{"a":"中"}}
            {"key":"gone","value":null}
            {"end":3}
            """;

    @Test
    void keysAreUnescapedAndValuesKeepTheirExactText() throws IOException {
        Map<String, String> expected = Map.of(
                "", "{\"price\":39.00}",
                "\",\"value\":😀\\", "{\"a\":\"中\"}",
                "gone", "deleted");
        assertEquals(expected, read(ANSWER.getBytes(UTF_8)));
    }

    @Test
    void anAnswerThatIsCutAtAnyByteIsRefused() {
        byte[] whole = ANSWER.getBytes(UTF_8);
        for (int length = 0; length < whole.length; length++) {
            byte[] cut = Arrays.copyOf(whole, length);
            assertThrows(IOException.class, () -> read(cut), "cut at " + length);
        }
    }

    @Test
    void aMalformedAnswerIsRefused() {
        List<String> answers = List.of(
                ANSWER.replace("\"end\":3", "\"end\":2"),
                ANSWER.replace("\"cursor\":\"c\",", ""),
                ANSWER.replace("null}", "}"),
                ANSWER.replace("gone\",\"value\":null}", "gone\\"),
                ANSWER + "more",
                "\n");
        for (String answer : answers) {
            assertThrows(IOException.class, () -> read(answer.getBytes(UTF_8)), answer);
        }
    }

    private static Map<String, String> read(byte[] answer) throws IOException {
        FeedReader reader = new FeedReader(new ByteArrayInputStream(answer));
        Map<String, String> values = new HashMap<>();
        for (KeyLine line = reader.next(); line != null; line = reader.next()) {
            values.put(line.key(), line.isDelete() ? "deleted" : line.value());
        }
        return values;
    }
}
