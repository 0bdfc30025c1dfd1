# From the repository's root:
#   docker build -f deploy/Dockerfile -t weir .
#   docker build -f deploy/Dockerfile -t weir-module --target module .

FROM rust:1.95-slim-bookworm AS source
WORKDIR /src
COPY . .

FROM source AS build
RUN cargo install --locked --profile dist --path . --root /image/usr --no-track

# Beside the binary go only the libraries that it links, and the CA roots for rediss://.
# Called as ratelimit, or in its environment, Weir reads envoyproxy/ratelimit's settings.
WORKDIR /image
RUN ldd usr/bin/weir | grep -o '/[^ ]*' | xargs cp --parents -t . /etc/ssl/certs/ca-certificates.crt \
    && ln -s usr/bin bin \
    && ln -s weir usr/bin/ratelimit

# Envoy's Ubuntu image has glibc 2.35, which is older than this one's.
FROM source AS build-module
RUN cargo build --locked --profile dist --package weir-envoy \
    && readelf --version-info target/dist/libweir_envoy.so >versions \
    && ! grep 'GLIBC_2\.3[6-9]' versions

FROM scratch AS module
COPY --from=build-module /src/target/dist/libweir_envoy.so /

FROM scratch
COPY --from=build /image /
USER 65534:65534
# The admin port stays on loopback: reach it by running `weir` inside the container.
ENV WEIR_RULES=/etc/weir WEIR_GRPC=[::]:8081 WEIR_HTTP=[::]:8080
EXPOSE 8080 8081
HEALTHCHECK --interval=5s --timeout=3s CMD ["weir", "health"]
ENTRYPOINT ["weir"]
