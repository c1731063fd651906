# docker compose up
# With no GPU: docker compose -f compose.yaml -f ops/compose.cpu.yaml up
# Settings go in a file named .env, beside this one: see docs/deployment.md.
name: appliance

x-service: &service
  restart: unless-stopped
  security_opt: ["no-new-privileges:true"]
  logging:
    driver: json-file
    options: { max-size: 20m, max-file: "5" }

services:
  secrets:
    build: { context: ., target: gpu }
    command: [make-secrets, /secrets]
    user: "0:0" # New volumes belong to root.
    network_mode: none
    healthcheck: { disable: true }
    volumes:
      - appliance-secrets:/secrets/appliance
      - postgres-secrets:/secrets/postgres
      - prometheus-secrets:/secrets/prometheus
      - grafana-secrets:/secrets/grafana

  appliance:
    <<: *service
    build: { context: ., target: gpu }
    env_file:
      - { path: .env, required: false }
    environment:
      APPLIANCE_HOST: 0.0.0.0
      APPLIANCE_PORT: "30000"
      APPLIANCE_ADMIN_HOST: 0.0.0.0
      APPLIANCE_ADMIN_PORT: "30001"
      APPLIANCE_DATA_DIR: /data
      APPLIANCE_DATABASE_URL_FILE: /secrets/database-url
      APPLIANCE_METRICS_API_KEY_FILE: /secrets/metrics-key
      APPLIANCE_DEVICE: ${APPLIANCE_DEVICE:-cuda} # Never fall back to the CPU silently.
      APPLIANCE_MODEL_PATH: ${APPLIANCE_MODEL_PATH:-}
      APPLIANCE_GRAFANA_URL: ${APPLIANCE_GRAFANA_URL:-http://localhost:3000}
      HF_TOKEN: ${HF_TOKEN:-}
      OTEL_EXPORTER_OTLP_ENDPOINT: ${OTEL_EXPORTER_OTLP_ENDPOINT:-http://jaeger:4317}
    ports:
      - ${PUBLISH_DATA:-127.0.0.1:30000}:30000
      - ${PUBLISH_ADMIN:-127.0.0.1:30001}:30001
    volumes:
      - data:/data
      - models:/models
      - appliance-secrets:/secrets:ro
    shm_size: 4gb # NCCL uses it between GPUs. Only what is written takes memory.
    stop_grace_period: ${STOP_GRACE_PERIOD:-45s} # The drain takes up to 30 s.
    cap_drop: [ALL]
    deploy:
      resources:
        reservations:
          devices:
            - { driver: nvidia, device_ids: ["${GPUS:-all}"], capabilities: [gpu] }
    depends_on:
      secrets: { condition: service_completed_successfully }
      postgres: { condition: service_healthy }
      jaeger: { condition: service_started } # Serving must not wait for traces.

  postgres:
    <<: *service
    image: postgres:18.4
    environment:
      POSTGRES_USER: appliance
      POSTGRES_DB: appliance
      POSTGRES_PASSWORD_FILE: /secrets/password
    volumes:
      - postgres:/var/lib/postgresql
      - postgres-secrets:/secrets:ro
    shm_size: 256mb
    healthcheck:
      # Over TCP, since the server that sets up a new volume listens only on a socket.
      test: [CMD, pg_isready, --host=127.0.0.1, --username=appliance]
      interval: 2s
      start_period: 60s
    depends_on:
      secrets: { condition: service_completed_successfully }

  prometheus:
    <<: *service
    image: prom/prometheus:v3.12.0
    command:
      - --config.file=/etc/prometheus/prometheus.yml
      - --storage.tsdb.path=/prometheus
      - --storage.tsdb.retention.time=30d
    ports:
      - ${PUBLISH_PROMETHEUS:-127.0.0.1:9090}:9090
    volumes:
      - ./ops/prometheus:/etc/prometheus:ro
      - prometheus:/prometheus
      - prometheus-secrets:/secrets:ro
    healthcheck:
      test: [CMD, wget, -q, -O, /dev/null, "http://127.0.0.1:9090/-/ready"]
      interval: 5s
      start_period: 5m
    depends_on:
      secrets: { condition: service_completed_successfully }

  jaeger:
    <<: *service
    image: quay.io/jaegertracing/jaeger:2.19.0
    ports:
      - ${PUBLISH_JAEGER:-127.0.0.1:16686}:16686
    healthcheck:
      test: [CMD, wget, -q, -O, /dev/null, "http://127.0.0.1:16686/"]
      interval: 5s
      start_period: 60s

  grafana:
    <<: *service
    image: grafana/grafana:13.1.0
    environment:
      GF_SECURITY_ADMIN_PASSWORD__FILE: /secrets/password
      GF_SECURITY_SECRET_KEY__FILE: /secrets/secret-key
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/appliance/dashboards/health.json
      GF_ANALYTICS_REPORTING_ENABLED: "false"
    ports:
      - ${PUBLISH_GRAFANA:-127.0.0.1:3000}:3000
    volumes:
      - ./ops/grafana/provisioning/datasources:/etc/grafana/provisioning/datasources:ro
      - ./ops/grafana/provisioning/dashboards:/etc/grafana/provisioning/dashboards:ro
      - ./ops/grafana/dashboards:/etc/appliance/dashboards:ro
      - grafana:/var/lib/grafana
      - grafana-secrets:/secrets:ro
    healthcheck:
      test: [CMD, wget, -q, -O, /dev/null, "http://127.0.0.1:3000/api/health"]
      interval: 5s
      start_period: 5m
    depends_on:
      secrets: { condition: service_completed_successfully }
      prometheus: { condition: service_healthy }
      jaeger: { condition: service_healthy }

volumes:
  data:
  models:
  postgres:
  prometheus:
  grafana:
  appliance-secrets:
  postgres-secrets:
  prometheus-secrets:
  grafana-secrets:
