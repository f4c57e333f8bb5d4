# From the top of the repository:
#
#   docker build -f scripts/examples/Dockerfile -t requant:local .
#   docker run --rm --user "$(id -u):$(id -g)" -v /models:/models requant:local \
#       convert /models/DeepSeek-R1 /models/R1-bf16
FROM debian:12-slim AS build
RUN apt-get update && apt-get install -y --no-install-recommends \
    gcc libc6-dev meson ninja-build pkg-config libjson-c-dev libxxhash-dev libpcre2-dev \
    libutf8proc-dev libzstd-dev zlib1g-dev libcurl4-openssl-dev libssl-dev
COPY . /source
RUN meson setup /build /source -Dtests=disabled && ninja -C /build requant

FROM debian:12-slim
RUN apt-get update && apt-get install -y --no-install-recommends \
    libgomp1 libjson-c5 libxxhash0 libpcre2-8-0 libutf8proc2 libzstd1 zlib1g libcurl4 \
    ca-certificates && rm -rf /var/lib/apt/lists/*
COPY --from=build /build/requant /usr/local/bin/requant
USER 1000:1000
ENTRYPOINT ["requant"]
