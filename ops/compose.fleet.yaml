# Two appliances, on a GPU each, behind the smg gateway: see docs/fleet.md.
# docker compose -f compose.yaml -f ops/compose.fleet.yaml up
services:
  appliance:
    hostname: appliance
    environment:
      APPLIANCE_SHARED_DIR: /shared
    volumes:
      - data:/shared # So a stack that had one appliance keeps its adapters and files.
    deploy: !override
      resources:
        reservations:
          devices:
            - { driver: nvidia, device_ids: ["0"], capabilities: [gpu] }

  appliance-2:
    extends: { file: compose.yaml, service: appliance }
    hostname: appliance-2
    # A key file works only on the appliances that have it.
    command: [sh, -c, "cp -p /shared/*.key /data/ 2>/dev/null; exec appliance serve"]
    environment:
      APPLIANCE_SHARED_DIR: /shared
    ports: !override
      - ${PUBLISH_DATA_2:-127.0.0.1:30010}:30000
      - ${PUBLISH_ADMIN_2:-127.0.0.1:30011}:30001
    volumes: !override
      - data-2:/data
      - data:/shared
      - models:/models
      - appliance-secrets:/secrets:ro
    deploy: !override
      resources:
        reservations:
          devices:
            - { driver: nvidia, device_ids: ["1"], capabilities: [gpu] }
    depends_on:
      appliance: { condition: service_healthy } # It makes the keys, and fetches the model.

  gateway:
    build: { context: ops/gateway }
    restart: unless-stopped
    security_opt: ["no-new-privileges:true"]
    cap_drop: [ALL]
    logging:
      driver: json-file
      options: { max-size: 20m, max-file: "5" }
    command:
      - --host=0.0.0.0
      - --port=8000
      - --worker=http://appliance:30000
      - --worker=http://appliance-2:30000
      - --model=default
      - --model=${APPLIANCE_SERVED_MODEL_NAME:-${APPLIANCE_MODEL_PATH:-default}}
      - --model=${GATEWAY_MODELS:-} # Added models, adapters and aliases, with commas.
      - --health-check-endpoint=/ready
      - --health-check-interval-secs=2
      - --health-check-timeout-secs=2
      - --health-failure-threshold=2
      - --health-success-threshold=1
      - --cb-failure-threshold=3
      - --cb-timeout-duration-secs=5
      - --cb-success-threshold=1
      - --worker-startup-check-interval=2
      - --history-backend=none # It knows no tenants, so it must keep nobody's responses.
      - --prometheus-host=127.0.0.1
      - --shutdown-grace-period-secs=30
    ports:
      - ${PUBLISH_GATEWAY:-127.0.0.1:8000}:8000
    stop_grace_period: ${STOP_GRACE_PERIOD:-45s}
    healthcheck:
      test:
        - CMD
        - python
        - -c
        - import urllib.request as r; r.urlopen('http://127.0.0.1:8000/readiness', timeout=4)
      interval: 5s
      start_period: 60s
    depends_on:
      appliance: { condition: service_healthy }
      appliance-2: { condition: service_healthy }

  prometheus:
    command:
      - --config.file=/etc/prometheus/fleet.yml
      - --storage.tsdb.path=/prometheus
      - --storage.tsdb.retention.time=30d

volumes:
  data-2:
