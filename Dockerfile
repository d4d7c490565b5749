# BACKEND is cpu, vulkan or cuda. The last also needs NVIDIA's images here; see docs/deploy.md.
ARG BUILD_IMAGE=docker.io/library/rust:1.95-slim-trixie
ARG BASE_IMAGE=docker.io/library/debian:trixie-slim

FROM ${BUILD_IMAGE} AS build
ARG BACKEND=cpu
ENV CARGO_HOME=${CARGO_HOME:-/usr/local/cargo}
RUN case "${BACKEND}" in \
        cpu) extra= ;; \
        vulkan) extra="glslc libvulkan-dev spirv-headers" ;; \
        cuda) extra=rustup ;; \
        *) echo "BACKEND must be cpu, vulkan or cuda" >&2; exit 1 ;; \
    esac \
    && apt-get update \
    && apt-get install -y --no-install-recommends \
        ca-certificates cmake g++ libcap2-bin libclang-dev make ${extra} \
    && rm -rf /var/lib/apt/lists/* \
    && if [ "${BACKEND}" = cuda ]; then rustup default 1.95; fi
WORKDIR /src
COPY . .
# Cargo goes by the files' times, so it could take a cached build of another checkout for this one's.
# With SOURCE_DATE_EPOCH set, llama.cpp would leave out AVX2.
RUN --mount=type=cache,target=/usr/local/cargo/registry,sharing=locked \
    --mount=type=cache,target=/src/target,sharing=locked,id=tokenloom-${BACKEND} \
    touch build.rs \
    && unset SOURCE_DATE_EPOCH \
    && cargo install --locked --path . --root /out --features "${BACKEND#cpu}" \
    && strip /out/bin/tokenloom
# For PORT=80. The capability is only permitted: an effective one would keep the program from
# starting where all are dropped. Any at all would hide LD_LIBRARY_PATH, and so a GPU's driver.
RUN if [ "${BACKEND}" = cpu ]; then setcap cap_net_bind_service=p /out/bin/tokenloom; fi

FROM ${BASE_IMAGE}
ARG BACKEND=cpu
RUN if [ "${BACKEND}" = vulkan ]; then extra="libegl1 libvulkan1 mesa-vulkan-drivers"; fi \
    && apt-get update \
    && apt-get install -y --no-install-recommends ca-certificates tini ${extra} \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 10001 --user-group --home-dir /tmp --no-log-init tokenloom \
    && install -d -m 1777 /data
COPY --from=build /out/bin/tokenloom /usr/local/bin/
# By number, which Kubernetes needs to see that it is not root.
USER 10001:10001
ENV DEFAULT_HOSTNAME=0.0.0.0 HF_HOME=/data HOME=/tmp
VOLUME /data
EXPOSE 3000
# The server stops by itself as PID 1, but `run` and `convert` would not get Ctrl-C there.
ENTRYPOINT ["tini", "-s", "--", "tokenloom"]
