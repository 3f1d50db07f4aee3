package snapsync.client;

import static java.util.stream.Collectors.groupingBy;
import static java.util.stream.Collectors.toSet;
import static org.junit.jupiter.api.Assertions.assertEquals;

import java.util.ArrayList;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.Random;
import java.util.Set;
import org.junit.jupiter.api.Test;

class IndexDataTest {
    private record Plan(int seats, int version) {
    }

    private record Version(IndexData<Plan> index, Map<String, Plan> plain) {
    }

    @Test
    void everyVersionEqualsAPlainModelAlsoAfterLaterChanges() {
        Index<Plan, Integer> bySeats =
                Index.of("by_seats", plan -> plan.seats() == 1 ? null : plan.seats());
        Random random = new Random(1);
        List<Version> versions = new ArrayList<>();
        IndexData<Plan> index = IndexData.empty();
        Map<String, Plan> plain = new HashMap<>();
        for (int version = 0; version < 20; version++) {
            IndexData.Builder<Plan> builder = new IndexData.Builder<>(bySeats, index);
            int changes = List.of(3, 100, 2000).get(random.nextInt(3));
            for (int number : random.ints(0, 3000).distinct().limit(changes).toArray()) {
                // Half of the records have the value 0.
                int seats = random.nextInt(2) * random.nextInt(300);
                Plan plan = random.nextInt(3) == 0 ? null : new Plan(seats, version);
                builder.update("key-" + number, plan);
                plain.compute("key-" + number, (key, old) -> plan);
            }
            index = builder.build();
            versions.add(new Version(index, Map.copyOf(plain)));
        }

        for (Version version : versions) {
            Map<Integer, Set<Map.Entry<String, Plan>>> groups = version.plain().entrySet().stream()
                    .filter(entry -> entry.getValue().seats() != 1)
                    .collect(groupingBy(entry -> entry.getValue().seats(), toSet()));
            assertEquals(groups.size(), version.index().groups().size());
            groups.forEach((seats, entries) ->
                    assertEquals(entries, new MapView<>(version.index().find(seats)).entrySet()));
        }
    }
}
