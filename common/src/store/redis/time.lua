-- Returns the time in seconds and microseconds.
--
-- It is a script so that it can have a key. A Cluster then sends every call to the same server.
return redis.call('TIME')
