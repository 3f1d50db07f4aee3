package snapsync.client;

import java.util.List;
import java.util.Objects;

/**
 * Gives a type to the records whose keys start with its name and a colon. Pass it to {@link
 * DatasetOptions#ofTables}, and then to {@link Snapshot#table}. It holds no data, so datasets may
 * share it.
 */
public final class Table<T> {
    private final String name;
    private final String prefix;
    private final DatasetOptions<T> options;

    private Table(String name, DatasetOptions<T> options) {
        if (!Objects.requireNonNull(name, "name").matches("[A-Za-z0-9_-]+")) {
            throw new IllegalArgumentException(
                    "the table name \"" + name + "\" must have only letters, digits, '_' and '-'");
        }
        this.name = name;
        this.prefix = name + ":";
        this.options = options;
    }

    /** Makes a table that is decoded as by {@link DatasetOptions#decodeAs}. */
    public static <T> Table<T> of(String name, Class<T> type) {
        return new Table<>(name, DatasetOptions.decodeAs(type));
    }

    /** Makes a table that is decoded with the caller's own function. */
    public static <T> Table<T> of(String name, Decoder<T> decoder) {
        return new Table<>(name, DatasetOptions.decodeWith(decoder));
    }

    /** Returns a table that also has this index of its own records. */
    public Table<T> withIndex(Index<T, ?> index) {
        return new Table<>(name, options.withIndex(index));
    }

    @Override
    public String toString() {
        return "table \"" + name + "\"";
    }

    String prefix() {
        return prefix;
    }

    Decoder<T> decoder() {
        return options.decoder();
    }

    List<Index<T, ?>> indexes() {
        return options.indexes();
    }
}
