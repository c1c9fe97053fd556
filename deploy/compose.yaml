# The three services on one machine, with Prometheus and Grafana:
#
#   docker compose --file deploy/compose.yaml up --build
#
# Ports are published on loopback only, and there is no TLS. Docker hides which user is calling, so
# the first start makes a token for the services, and a password for Grafana's user `admin`:
#
#   export TENSORYARD_TOKEN=$(docker compose --file deploy/compose.yaml exec agent cat /auth/token)
#   docker compose --file deploy/compose.yaml exec agent cat /auth/grafana-password
name: tensoryard

x-service: &service
  restart: unless-stopped
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  security_opt: [no-new-privileges]
  stop_grace_period: 30s
  depends_on: &tokens-made
    tokens: {condition: service_completed_successfully}
  environment:
    TENSORYARD_TOKEN_FILE: /auth/tokens
    TENSORYARD_INSECURE: "1" # It has no TLS.

services:
  tokens:
    build: {context: .., dockerfile: deploy/Dockerfile, target: agent}
    entrypoint: [python3, /make_tokens.py, /auth]
    network_mode: none
    healthcheck: {disable: true}
    volumes: [./compose/make_tokens.py:/make_tokens.py:ro, auth:/auth]

  agent:
    <<: *service
    build: {context: .., dockerfile: deploy/Dockerfile, target: agent}
    # The kernel names a workload by its pid, which means something only in the host's namespace.
    pid: host
    ports: ["127.0.0.1:7401:7401"]
    volumes:
      - agent:/data
      - auth:/auth:ro
      - ${SOCKET_DIR:-/run/tensoryard}:/run/tensoryard
    # To let it see NVIDIA GPUs, add `gpus: all`.

  executor:
    <<: *service
    build:
      context: ..
      dockerfile: deploy/Dockerfile
      target: executor
      args: {ACCELERATOR: cpu}
    # After the drain it saves the trainers that have unsaved training.
    stop_grace_period: 330s
    ports: ["127.0.0.1:7402:7402"]
    volumes: [executor:/data, auth:/auth:ro]

  profiles:
    <<: *service
    build: {context: .., dockerfile: deploy/Dockerfile, target: profiles}
    ports: ["127.0.0.1:7403:7403"]
    volumes: [profiles:/data, auth:/auth:ro]

  prometheus:
    image: prom/prometheus:v3.5.0
    restart: unless-stopped
    depends_on: *tokens-made
    # It has no login, so it listens where only Grafana can reach it.
    network_mode: service:grafana
    command:
      - --config.file=/etc/prometheus/prometheus.yml
      - --storage.tsdb.path=/prometheus
      - --web.listen-address=127.0.0.1:9090
    volumes:
      - auth:/auth:ro
      - ./compose/prometheus.yaml:/etc/prometheus/prometheus.yml:ro
      - ./helm/tensoryard/files/alerts.yaml:/etc/prometheus/alerts.yaml:ro
      - prometheus:/prometheus

  grafana:
    image: grafana/grafana:12.1.0
    restart: unless-stopped
    ports: ["127.0.0.1:3000:3000"]
    depends_on: *tokens-made
    environment:
      GF_SECURITY_ADMIN_PASSWORD__FILE: /auth/grafana-password
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/tensoryard.json
    volumes:
      - auth:/auth:ro
      - ./compose/grafana-datasource.yaml:/etc/grafana/provisioning/datasources/prometheus.yaml:ro
      - ./compose/grafana-dashboards.yaml:/etc/grafana/provisioning/dashboards/tensoryard.yaml:ro
      - ./helm/tensoryard/files/dashboard.json:/etc/grafana/dashboards/tensoryard.json:ro

volumes:
  agent:
  auth:
  executor:
  profiles:
  prometheus:
