import java.io.BufferedReader;
import java.io.IOException;
import java.io.InputStreamReader;
import java.net.URI;
import java.net.http.HttpClient;
import java.net.http.HttpRequest;
import java.net.http.HttpResponse;
import java.sql.Connection;
import java.sql.DriverManager;
import java.sql.PreparedStatement;
import java.sql.ResultSet;
import java.sql.SQLException;
import java.time.Duration;
import java.util.ArrayList;
import java.util.Arrays;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.function.UnaryOperator;
import java.util.regex.Matcher;
import java.util.regex.Pattern;

/**
 * An application that keeps writing to {@code points} while that moves to 16 tables.
 *
 * <pre>java -cp mariadb-java-client.jar DualWriter.java NODE_URL NAME OLD_JDBC_URL NEW_JDBC_URL</pre>
 *
 * It reads {@code add ID AMOUNT}, {@code delete ID} and {@code get ID}, a line each, and answers each with a line.
 * If the node needs a token, set {@code SNAPSYNC_TOKEN}.
 */
public class DualWriter {
    record Switch(long epoch, List<String> write, String truth, double percent, List<String> allow) {
        /** The side to read from, outside a write. */
        String readSide(long id) {
            boolean hasMoved = allow.contains(Long.toString(id)) || id % 10000 < Math.round(percent * 100);
            return write.size() == 1 ? truth : hasMoved ? "new" : "old";
        }
    }

    /** Keeps the switch fresh, and confirms an epoch once no transaction uses an earlier one. */
    static final class Migration {
        private final HttpClient http = HttpClient.newHttpClient();
        private final String url;
        private final List<Switch> pinned = new ArrayList<>();
        private Switch current;
        private Long expires;
        private String trouble = "";

        Migration(String url) {
            this.url = url;
        }

        synchronized Switch pin() throws IOException {
            if (current == null || expires != null && System.nanoTime() - expires >= 0) {
                throw new IOException("there is no current switch");
            }
            pinned.add(current);
            return current;
        }

        synchronized void release(Switch pin) {
            pinned.remove(pin);
        }

        private synchronized long confirmed() {
            return pinned.stream().mapToLong(Switch::epoch).min().orElse(current == null ? 0 : current.epoch);
        }

        /** Tells whether it succeeded. If not, the last switch stays in use. */
        boolean checkIn() throws InterruptedException {
            long asked = System.nanoTime();
            String json = call("POST", "?confirmed=" + confirmed());
            if (json == null) {
                return false;
            }
            List<String> write = Arrays.asList(field(json, "write").split(","));
            List<String> allow = Arrays.asList(field(json, "allow").split(","));
            double percent = Double.parseDouble(field(json, "percent"));
            String trust = field(json, "expires_ms");
            synchronized (this) {
                current = new Switch(Long.parseLong(field(json, "epoch")), write, field(json, "truth"), percent, allow);
                expires = trust.equals("null") ? null : asked + Long.parseLong(trust) * 1_000_000;
            }
            return true;
        }

        /** Gives the answer, or null after a failure, which it logs unless it is the same as the last. */
        String call(String method, String query) throws InterruptedException {
            HttpRequest request = HttpRequest.newBuilder(URI.create(url + query))
                    .method(method, HttpRequest.BodyPublishers.noBody())
                    .header("Authorization", "Bearer " + System.getenv().getOrDefault("SNAPSYNC_TOKEN", "none"))
                    .timeout(Duration.ofSeconds(2))
                    .build();
            try {
                HttpResponse<String> answer = http.send(request, HttpResponse.BodyHandlers.ofString());
                if (answer.statusCode() >= 300) {
                    throw new IOException(answer.statusCode() + " " + answer.body());
                }
                trouble = "";
                return answer.body();
            } catch (IOException failure) {
                if (!trouble.equals(failure.toString())) {
                    trouble = failure.toString();
                    System.err.println("cannot check in: " + trouble);
                }
                return null;
            }
        }

        /** Stands in for your JSON library, which the JDK lacks. */
        private static String field(String json, String name) {
            Matcher found = Pattern.compile("\"" + name + "\":(\\[[^]]*|[^,}]*)").matcher(json);
            return found.find() ? found.group(1).replaceAll("[\\[\"]", "") : "";
        }
    }

    /** Changes one balance; null stands for no row. It returns only when every side has committed. */
    static void change(Switch pin, Map<String, Connection> sides, long id, UnaryOperator<Long> change)
            throws SQLException {
        for (int attempt = 1; ; attempt++) {
            try {
                write(pin, sides, id, change);
                break;
            } catch (SQLException beforeAnyCommit) {
                boolean isDeadlock = List.of(1205, 1213).contains(beforeAnyCommit.getErrorCode());
                if (!isDeadlock || attempt == 20) {
                    throw beforeAnyCommit;
                }
                for (String side : pin.write) {
                    sides.get(side).rollback();
                }
            }
        }
        // If the second commit fails, the caller hears of a failure, and the migration mends the row.
        sides.get(pin.truth).commit();
        for (String side : pin.write) {
            if (!side.equals(pin.truth)) {
                sides.get(side).commit();
            }
        }
    }

    static void write(Switch pin, Map<String, Connection> sides, long id, UnaryOperator<Long> change)
            throws SQLException {
        Long balance = null;
        // The old row is locked first, whichever side is the truth.
        for (String side : pin.write) {
            Long found = run(sides.get(side), "SELECT balance FROM " + table(side, id) + " WHERE id = ? FOR UPDATE", id);
            balance = side.equals(pin.truth) ? change.apply(found) : balance;
        }
        // Each side gets the whole row, never "balance + 5", which would keep a difference alive.
        for (String side : pin.write) {
            if (balance == null) {
                run(sides.get(side), "DELETE FROM " + table(side, id) + " WHERE id = ?", id);
            } else {
                run(sides.get(side), "INSERT INTO " + table(side, id)
                        + " VALUES (?, ?) ON DUPLICATE KEY UPDATE balance = VALUES(balance)", id, balance);
            }
        }
    }

    static String table(String side, long id) {
        return side.equals("old") ? "points" : "points_" + Math.floorMod(id, 16);
    }

    /** Carries out one line of input. */
    static String answer(Switch pin, Map<String, Connection> sides, String[] words) throws SQLException {
        long id = Long.parseLong(words[1]);
        switch (words[0]) {
            case "get" -> {
                String side = pin.readSide(id);
                Long balance = run(sides.get(side), "SELECT balance FROM " + table(side, id) + " WHERE id = ?", id);
                sides.get(side).commit();
                return balance + " from " + side;
            }
            case "add" -> change(pin, sides, id, balance -> (balance == null ? 0 : balance) + Long.parseLong(words[2]));
            case "delete" -> change(pin, sides, id, balance -> null);
            default -> throw new IllegalArgumentException("no such command");
        }
        return "ok";
    }

    /** Runs a statement, and gives the first value of its result, if it has one. */
    static Long run(Connection connection, String sql, long... values) throws SQLException {
        try (PreparedStatement statement = connection.prepareStatement(sql)) {
            for (int index = 0; index < values.length; index++) {
                statement.setLong(index + 1, values[index]);
            }
            try (ResultSet rows = statement.execute() ? statement.getResultSet() : null) {
                return rows != null && rows.next() ? rows.getLong(1) : null;
            }
        }
    }

    static Connection connect(String url) throws SQLException {
        Connection connection = DriverManager.getConnection(url);
        // No server sees a deadlock that spans two connections, so only a timeout ends one.
        run(connection, "SET innodb_lock_wait_timeout = 2");
        connection.setAutoCommit(false);
        return connection;
    }

    public static void main(String[] args) throws Exception {
        Migration migration = new Migration(args[0] + "/v1/migrations/points/applications/" + args[1]);
        Map<String, Connection> sides = new HashMap<>(Map.of("old", connect(args[2]), "new", connect(args[3])));
        while (!migration.checkIn()) {
            Thread.sleep(250);
        }
        Thread follower = new Thread(() -> {
            try {
                while (true) {
                    migration.checkIn();
                    Thread.sleep(250);
                }
            } catch (InterruptedException leaving) {
                Thread.currentThread().interrupt();
            }
        });
        follower.setDaemon(true);
        follower.start();
        System.out.println("ready");

        BufferedReader input = new BufferedReader(new InputStreamReader(System.in));
        for (String line = input.readLine(); line != null; line = input.readLine()) {
            Switch pin = null;
            try {
                if (sides.isEmpty()) {
                    sides.putAll(Map.of("old", connect(args[2]), "new", connect(args[3])));
                }
                pin = migration.pin();
                System.out.println(answer(pin, sides, line.trim().split(" +")));
            } catch (IOException | SQLException | RuntimeException failure) {
                // Closing rolls back whatever is still open, before the pin is released.
                for (Connection connection : sides.values()) {
                    connection.close();
                }
                sides.clear();
                System.out.println("failed: " + failure);
            } finally {
                migration.release(pin);
            }
        }
        follower.interrupt();
        follower.join();
        migration.call("DELETE", "");
    }
}
