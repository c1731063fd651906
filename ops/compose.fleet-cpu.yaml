# The fleet with no GPU. It comes last:
# docker compose -f compose.yaml -f ops/compose.fleet.yaml -f ops/compose.cpu.yaml -f ops/compose.fleet-cpu.yaml up
services:
  appliance-2:
    build: { target: cpu }
    image: appliance-2:cpu
    pull_policy: build
    environment:
      APPLIANCE_DEVICE: cpu
    deploy: !reset null
