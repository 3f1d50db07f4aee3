package snapsync.client;

import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertNull;

import java.util.ArrayList;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.Random;
import java.util.function.IntFunction;
import org.junit.jupiter.api.Test;

class PersistentMapTest {
    private record Version(PersistentMap<String, Integer> actual, Map<String, Integer> expected) {
    }

    @Test
    void everyVersionEqualsAPlainMapWhileLaterOnesGrowAndShrink() {
        assertMatchesPlainMap(20_000, number -> "key-" + number);
    }

    @Test
    void keysWithTheSameHashCodeStayApart() {
        // "Aa" and "BB" have the same hash code, and so have all rows of seven of them.
        assertMatchesPlainMap(128, number ->
                Integer.toBinaryString(128 + number).replace("0", "Aa").replace("1", "BB"));
    }

    @Test
    void aValueIsUnchangedOnlyWithItsOwnFingerprint() {
        PersistentMap.Builder<String, String> builder =
                PersistentMap.<String, String>empty().toBuilder();
        builder.put("a", "value", 7);
        PersistentMap<String, String> map = builder.build();

        assertEquals("value", map.getIfUnchanged("a", 7));
        assertNull(map.getIfUnchanged("a", 8));
        assertNull(map.getIfUnchanged("b", 7));
    }

    private static void assertMatchesPlainMap(int keyCount, IntFunction<String> keyOf) {
        Random random = new Random(1);
        List<Version> versions = new ArrayList<>();
        PersistentMap<String, Integer> map = PersistentMap.empty();
        Map<String, Integer> plain = new HashMap<>();
        for (int round = 0; round < 24; round++) {
            double shareOfPuts = round % 12 < 4 ? 0.9 : 0.02;
            PersistentMap.Builder<String, Integer> builder = map.toBuilder();
            for (int edits = random.nextInt(keyCount); edits >= 0; edits--) {
                String key = keyOf.apply(random.nextInt(keyCount));
                if (random.nextDouble() < shareOfPuts) {
                    int value = random.nextInt();
                    builder.put(key, value, value);
                    plain.put(key, value);
                } else {
                    assertEquals(plain.remove(key) != null, builder.remove(key));
                }
            }
            map = builder.build();
            versions.add(new Version(map, new HashMap<>(plain)));
        }

        for (Version version : versions) {
            Map<String, Integer> listed = new HashMap<>();
            version.actual.forEach(entry -> listed.put(entry.getKey(), entry.getValue()));
            assertEquals(version.expected, listed);
            assertEquals(version.expected.size(), version.actual.size());
            for (int number = 0; number < keyCount; number++) {
                String key = keyOf.apply(number);
                assertEquals(version.expected.get(key), version.actual.get(key));
            }
        }
    }
}
