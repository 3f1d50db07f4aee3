package snapsync.client;

import java.util.AbstractMap;
import java.util.AbstractSet;
import java.util.Iterator;
import java.util.Map;
import java.util.Set;

/** Shows a {@link PersistentMap} as a standard read-only map. */
class MapView<K, V> extends AbstractMap<K, V> {
    private final PersistentMap<K, V> map;

    MapView(PersistentMap<K, V> map) {
        this.map = map;
    }

    @Override
    public V get(Object key) {
        return key == null ? null : map.get(key);
    }

    @Override
    public boolean containsKey(Object key) {
        return get(key) != null;
    }

    @Override
    public int size() {
        return map.size();
    }

    @Override
    public Set<Map.Entry<K, V>> entrySet() {
        return new AbstractSet<>() {
            @Override
            public Iterator<Map.Entry<K, V>> iterator() {
                return map.iterator();
            }

            @Override
            public boolean contains(Object other) {
                if (other instanceof Map.Entry<?, ?> entry) {
                    V value = get(entry.getKey());
                    return value != null && value.equals(entry.getValue());
                }
                return false;
            }

            @Override
            public int size() {
                return map.size();
            }
        };
    }
}
