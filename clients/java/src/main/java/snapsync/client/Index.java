package snapsync.client;

import java.util.Objects;
import java.util.function.Function;

/**
 * Groups records by the value of a function. Pass it to {@link DatasetOptions#withIndex}, and then
 * to {@link Snapshot#find}. It holds no data, so datasets may share it.
 */
public final class Index<T, V> {
    private final String name;
    private final Function<? super T, ? extends V> function;

    private Index(String name, Function<? super T, ? extends V> function) {
        this.name = Objects.requireNonNull(name, "name");
        this.function = Objects.requireNonNull(function, "function");
    }

    /**
     * Makes an index, whose name appears in errors. The function is called once for each new or
     * changed record. It returns a value that is fit to be a map's key, or null to leave the
     * record out. If it throws, the version is rejected.
     */
    public static <T, V> Index<T, V> of(String name, Function<? super T, ? extends V> function) {
        return new Index<>(name, function);
    }

    @Override
    public String toString() {
        return "index \"" + name + "\"";
    }

    V valueOf(T record) {
        return function.apply(record);
    }
}
