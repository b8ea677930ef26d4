# A trial on one machine, with simulated readers:
#   export BANDITSTREAM_SERVE_KEY=$(openssl rand -hex 16)
#   docker compose -f docker/compose.yml up --build
# `serve` is at http://127.0.0.1:8000, the dashboard at http://127.0.0.1:8080, and Kafka at 127.0.0.1:9092.
name: banditstream

x-banditstream: &banditstream
  build:
    context: ..
    dockerfile: docker/Dockerfile
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  restart: unless-stopped
  stop_grace_period: 30s
  environment:
    BANDITSTREAM_KAFKA_BOOTSTRAP_SERVERS: kafka:19092
    BANDITSTREAM_KAFKA_TOPIC_PREFIX: trial.
    BANDITSTREAM_MODEL_CONTEXT_DIM: "6"
    BANDITSTREAM_MODEL_ARM_DIM: "6"
    BANDITSTREAM_BUCKETS_HOLDOUT: "0.1"
    BANDITSTREAM_JOIN_WINDOW_S: "5"
    BANDITSTREAM_SERVE_KEY: "${BANDITSTREAM_SERVE_KEY:?set it to a random key, as the first lines of compose.yml show}"

services:
  kafka:
    image: apache/kafka:4.4.0
    restart: unless-stopped
    ports: ["127.0.0.1:9092:9092"]
    volumes: ["kafka:/var/lib/kafka/data"]
    environment:
      KAFKA_NODE_ID: "1"
      KAFKA_PROCESS_ROLES: broker,controller
      KAFKA_LISTENERS: HOST://:9092,INTERNAL://:19092,CONTROLLER://:9093
      KAFKA_ADVERTISED_LISTENERS: HOST://127.0.0.1:9092,INTERNAL://kafka:19092
      KAFKA_LISTENER_SECURITY_PROTOCOL_MAP: HOST:PLAINTEXT,INTERNAL:PLAINTEXT,CONTROLLER:PLAINTEXT
      KAFKA_INTER_BROKER_LISTENER_NAME: INTERNAL
      KAFKA_CONTROLLER_LISTENER_NAMES: CONTROLLER
      KAFKA_CONTROLLER_QUORUM_VOTERS: 1@kafka:9093
      KAFKA_LOG_DIRS: /var/lib/kafka/data
      KAFKA_AUTO_CREATE_TOPICS_ENABLE: "false"
      KAFKA_GROUP_INITIAL_REBALANCE_DELAY_MS: "0"
      KAFKA_OFFSETS_TOPIC_REPLICATION_FACTOR: "1"
      KAFKA_TRANSACTION_STATE_LOG_REPLICATION_FACTOR: "1"
      KAFKA_TRANSACTION_STATE_LOG_MIN_ISR: "1"
    healthcheck:
      test: [CMD, /opt/kafka/bin/kafka-broker-api-versions.sh, --bootstrap-server, "kafka:19092"]
      interval: 60s
      timeout: 20s
      start_period: 120s
      start_interval: 3s

  topics:
    <<: *banditstream
    command: [topics, create]
    restart: "no"
    depends_on:
      kafka: { condition: service_healthy }

  worker:
    <<: *banditstream
    command: [worker]
    deploy:
      replicas: 2
    ports: ["127.0.0.1::9464"] # a free host port for each: docker compose port worker 9464
    depends_on:
      topics: { condition: service_completed_successfully }
    healthcheck:
      test: [CMD, python, -c, "import urllib.request as web; web.urlopen('http://127.0.0.1:9464/readyz')"]
      interval: 10s
      start_period: 180s

  serve:
    <<: *banditstream
    command: [serve, --processes, "2"]
    ports: ["127.0.0.1:8000:8000"]
    depends_on:
      topics: { condition: service_completed_successfully }
    healthcheck:
      test: [CMD, python, -c, "import urllib.request as web; web.urlopen('http://127.0.0.1:8000/readyz')"]
      interval: 10s
      start_period: 180s

  sidecar:
    <<: *banditstream
    command: [sidecar]
    ports: ["127.0.0.1:8080:8080"]
    depends_on:
      topics: { condition: service_completed_successfully }
    healthcheck:
      test: [CMD, python, -c, "import urllib.request as web; web.urlopen('http://127.0.0.1:8080/readyz')"]
      interval: 10s
      start_period: 180s

  readers:
    <<: *banditstream
    command: [simulate, --url, "http://serve:8000", --rate, "1000"]
    depends_on:
      serve: { condition: service_healthy }
      worker: { condition: service_healthy }

volumes:
  kafka:
