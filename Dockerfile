FROM rust:1.95-bookworm AS build
WORKDIR /src
COPY . .
# To include the Kafka source, run: docker build --build-arg FEATURES=kafka .
ARG FEATURES=""
RUN cargo install --locked --path cli --features "$FEATURES" --root /out

FROM debian:bookworm-slim
# The Kafka client links to OpenSSL.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends ca-certificates libssl3 \
    && rm -rf /var/lib/apt/lists/* \
    && install -d -o 65532 /var/cache/snapsync
COPY --from=build /out/bin/snapsync /usr/local/bin/
USER 65532
EXPOSE 8080
ENTRYPOINT ["snapsync"]
CMD ["node", "--listen", "0.0.0.0:8080", "--cache-dir", "/var/cache/snapsync"]
