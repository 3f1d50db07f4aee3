package snapsync.client;

import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertThrows;

import java.util.List;
import java.util.Map;
import java.util.Set;
import org.junit.jupiter.api.Test;

class TableTest {
    private static final Table<Integer> SIZES = Table.of("sizes", Integer.class);

    @Test
    void hasItsOwnTypeAndAnUndeclaredOneIsAnError() throws Exception {
        DatasetOptions<Object> options = DatasetOptions.ofTables(SIZES);
        PersistentMap.Builder<String, Object> records =
                PersistentMap.<String, Object>empty().toBuilder();
        records.put("sizes:a:b", options.decode("sizes:a:b", "7"));
        records.put("sizes", options.decode("sizes", "{}"));
        records.put("sizes2:a", options.decode("sizes2:a", "{}"));
        Snapshot<Object> snapshot = new Candidate<>(records.build(), Set.of())
                .toSnapshot(null, List.of(), options.tables(), 1, false);

        assertEquals(Map.of("a:b", 7), snapshot.table(SIZES));
        Table<String> other = Table.of("sizes2", String.class);
        Exception error = assertThrows(IllegalArgumentException.class, () -> snapshot.table(other));
        assertEquals("the dataset was not opened with the table \"sizes2\"", error.getMessage());
    }

    @Test
    void optionsThatDoNotFitTablesAreRefused() {
        assertThrows(IllegalArgumentException.class, () -> Table.of("a:b", String.class));
        assertThrows(IllegalArgumentException.class, () -> DatasetOptions.ofTables(SIZES, SIZES));
        DatasetOptions<Object> options = DatasetOptions.ofTables(SIZES);
        Index<Object, Integer> index = Index.of("all", record -> 1);
        assertThrows(IllegalArgumentException.class, () -> options.withIndex(index));
    }
}
