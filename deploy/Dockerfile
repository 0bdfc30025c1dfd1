# From the repository's root: docker build -f deploy/Dockerfile -t weir .

FROM rust:1.95-slim-bookworm AS build
WORKDIR /src
COPY . .
RUN cargo install --locked --path . --root /image/usr --no-track

# Beside the binary go only the libraries that it links, and the CA roots for rediss://.
# Called as ratelimit, or in its environment, Weir reads envoyproxy/ratelimit's settings.
WORKDIR /image
RUN ldd usr/bin/weir | grep -o '/[^ ]*' | xargs cp --parents -t . /etc/ssl/certs/ca-certificates.crt \
    && ln -s usr/bin bin \
    && ln -s weir usr/bin/ratelimit

FROM scratch
COPY --from=build /image /
USER 65534:65534
# The admin port stays on loopback: reach it by running `weir` inside the container.
ENV WEIR_RULES=/etc/weir WEIR_GRPC=[::]:8081 WEIR_HTTP=[::]:8080
EXPOSE 8080 8081
HEALTHCHECK --interval=5s --timeout=3s CMD ["weir", "health"]
ENTRYPOINT ["weir"]
