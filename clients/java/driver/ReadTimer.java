import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.Random;
import java.util.function.LongSupplier;
import snapsync.client.Dataset;

/** Times reads from a dataset, and the same reads from a {@code HashMap}. */
final class ReadTimer {
    private static final int WARM_UP_ROUNDS = 2;
    private static final int TIMED_ROUNDS = 3;

    /** Takes the results of the reads, so that the compiler cannot leave them out. */
    private static volatile long sink;

    private ReadTimer() {
    }

    static Map<String, Double> compare(Dataset<Driver.Product> dataset, int reads) {
        Map<String, Driver.Product> map = new HashMap<>(dataset.snapshot());
        List<String> allKeys = map.keySet().stream().sorted().toList();
        String[] keys = new Random(1).ints(reads, 0, allKeys.size())
                .mapToObj(index -> new String(allKeys.get(index).toCharArray()))
                .toArray(String[]::new);

        long clientNanos = 0;
        long mapNanos = 0;
        // The two take turns, so that other load on the machine slows both alike.
        for (int round = 0; round < WARM_UP_ROUNDS + TIMED_ROUNDS; round++) {
            long clientRound = time(() -> sumPrices(dataset, keys));
            long mapRound = time(() -> sumPrices(map, keys));
            if (round >= WARM_UP_ROUNDS) {
                clientNanos += clientRound;
                mapNanos += mapRound;
            }
        }
        double timedReads = (double) reads * TIMED_ROUNDS;
        return Map.of("client_ns", clientNanos / timedReads, "map_ns", mapNanos / timedReads);
    }

    private static long time(LongSupplier reads) {
        long startedAt = System.nanoTime();
        sink = reads.getAsLong();
        return System.nanoTime() - startedAt;
    }

    private static long sumPrices(Dataset<Driver.Product> dataset, String[] keys) {
        long sum = 0;
        for (String key : keys) {
            sum += dataset.get(key).price();
        }
        return sum;
    }

    private static long sumPrices(Map<String, Driver.Product> map, String[] keys) {
        long sum = 0;
        for (String key : keys) {
            sum += map.get(key).price();
        }
        return sum;
    }
}
