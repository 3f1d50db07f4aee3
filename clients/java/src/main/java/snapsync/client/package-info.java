/**
 * Keeps local copies of snapsync datasets. Start at {@link snapsync.client.SnapsyncClient}.
 *
 * <p>Inside, each dataset has one {@code Follower}: a thread that asks a {@code Node} for changes
 * over an {@code HttpConnection}. A {@code FeedReader} parses the answer. The {@code Replica}
 * builds the next {@code PersistentMap} from it, serves that through the {@code Dataset}, and
 * saves it in the {@code CacheFile}. {@code Startup} decides when the first load is over.
 */
package snapsync.client;
