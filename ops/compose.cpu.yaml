# docker compose -f compose.yaml -f ops/compose.cpu.yaml up
services:
  secrets:
    build: { target: cpu }
    image: appliance-secrets:cpu
    pull_policy: build
  appliance:
    build: { target: cpu }
    image: appliance:cpu # A name of its own, so that an image built for the GPU is not reused.
    pull_policy: build
    environment:
      APPLIANCE_DEVICE: cpu
    deploy: !reset null
