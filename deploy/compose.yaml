# Runs Redis, a collector for the example dataset, and two nodes on ports 8080 and 8082.
x-snapsync: &snapsync
  build: ..
  restart: unless-stopped
  environment:
    SNAPSYNC_REDIS: redis://redis

services:
  redis:
    image: redis:8
    restart: unless-stopped

  collector:
    <<: *snapsync
    command: [collector, -c, /example/snapsync.toml]
    volumes: ["../example:/example:ro"]

  node-a:
    <<: *snapsync
    command: [node, "--listen=0.0.0.0:8080", --name=a, "--advertise=http://node-a:8080", "--peer=http://node-b:8080", --cache-dir=/var/cache/snapsync]
    ports: ["127.0.0.1:8080:8080"]

  node-b:
    <<: *snapsync
    command: [node, "--listen=0.0.0.0:8080", --name=b, "--advertise=http://node-b:8080", "--peer=http://node-a:8080", --cache-dir=/var/cache/snapsync]
    ports: ["127.0.0.1:8082:8080"]
