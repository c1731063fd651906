# Targets: gpu (the default) and cpu. A base is Debian or Ubuntu whose python3 is 3.11 or later.
ARG CPU_BASE=debian:bookworm-slim
# The devel image, so that FlashInfer can compile its kernels for the GPU at hand, offline.
ARG GPU_BASE=nvidia/cuda:13.0.2-devel-ubuntu24.04


FROM ${CPU_BASE} AS cpu-base
COPY ops/container/prepare-base /tmp/
RUN sh /tmp/prepare-base

FROM cpu-base AS cpu-build
# To build from a folder of wheels, mount it and pass "--no-index --find-links FOLDER".
ARG PIP_SOURCES="--extra-index-url https://download.pytorch.org/whl/cpu"
COPY . /source
RUN sh /source/ops/container/install /source/constraints.txt /source ${PIP_SOURCES}

FROM cpu-base AS cpu
COPY --from=cpu-build /opt/appliance /opt/appliance
ENV PATH=/opt/appliance/bin:$PATH HF_HOME=/models APPLIANCE_DATA_DIR=/data \
    APPLIANCE_HOST=0.0.0.0 APPLIANCE_ADMIN_HOST=0.0.0.0
USER 10001:10001
VOLUME ["/data", "/models"]
EXPOSE 30000 30001
# A first start may download for hours. The period ends with the first success.
HEALTHCHECK --interval=5s --timeout=5s --start-period=168h CMD ["appliance-ready"]
ENTRYPOINT ["tini", "--"]
CMD ["appliance", "serve"]


FROM ${GPU_BASE} AS gpu-base
COPY ops/container/prepare-base /tmp/
# Triton compiles its launchers at run time, once, into /data.
RUN sh /tmp/prepare-base gcc g++ python3-dev

FROM gpu-base AS gpu-build
ARG PIP_SOURCES=""
# The dependencies first: they take long, and change seldom. The list is complete, but leaves out
# what FlashInfer needs only for kernels that we never call.
COPY ops/container/constraints-gpu.txt /tmp/
RUN python3 -m venv /opt/appliance \
    && /opt/appliance/bin/pip install --no-cache-dir --no-deps ${PIP_SOURCES} -r /tmp/constraints-gpu.txt
COPY . /source
RUN sh /source/ops/container/install /tmp/constraints-gpu.txt /source ${PIP_SOURCES}

FROM gpu-base AS gpu
COPY --from=gpu-build /opt/appliance /opt/appliance
ENV PATH=/opt/appliance/bin:$PATH HF_HOME=/models APPLIANCE_DATA_DIR=/data \
    APPLIANCE_HOST=0.0.0.0 APPLIANCE_ADMIN_HOST=0.0.0.0 APPLIANCE_DEVICE=cuda
USER 10001:10001
VOLUME ["/data", "/models"]
EXPOSE 30000 30001
HEALTHCHECK --interval=5s --timeout=5s --start-period=168h CMD ["appliance-ready"]
ENTRYPOINT ["tini", "--"]
CMD ["appliance", "serve"]
