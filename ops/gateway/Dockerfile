# The smg gateway, from its makers' wheel.
ARG BASE=debian:bookworm-slim
FROM ${BASE}
RUN apt-get update -qq \
    && DEBIAN_FRONTEND=noninteractive apt-get install -qq -y --no-install-recommends \
        ca-certificates python3 python3-venv tini \
    && rm -rf /var/lib/apt/lists/* \
    && python3 -m venv /opt/gateway \
    && /opt/gateway/bin/pip install --no-cache-dir smg==1.13.0
COPY start.py /opt/gateway/
ENV PATH=/opt/gateway/bin:$PATH HOME=/tmp
USER 10001:10001
ENTRYPOINT ["tini", "--", "python", "/opt/gateway/start.py"]
