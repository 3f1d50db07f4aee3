package snapsync.client;

import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertThrows;

import com.fasterxml.jackson.core.JsonProcessingException;
import com.fasterxml.jackson.databind.JsonNode;
import java.math.BigDecimal;
import java.util.List;
import org.junit.jupiter.api.Test;

class DatasetOptionsTest {
    record Plan(long seats, BigDecimal price) {
    }

    @Test
    void theDefaultDecoderIgnoresUnknownFields() throws Exception {
        Plan plan = decode(Plan.class, "{\"seats\":5,\"price\":7.50,\"later\":true}");
        assertEquals(new Plan(5, new BigDecimal("7.50")), plan);
    }

    @Test
    void theDefaultDecoderKeepsEveryDigit() throws Exception {
        String json = "{\"long\":123456789012345678901234567890,\"price\":0.12345678901234567890}";
        assertEquals(json, decode(JsonNode.class, json).toString());
    }

    @Test
    void theDefaultDecoderRefusesANumberThatDoesNotFitItsField() {
        for (String number : List.of("1.5", "12345678901234567890")) {
            String json = "{\"seats\":" + number + "}";
            assertThrows(JsonProcessingException.class, () -> decode(Plan.class, json));
        }
    }

    private static <T> T decode(Class<T> type, String json) throws Exception {
        return DatasetOptions.decodeAs(type).decoder().decode(json);
    }
}
