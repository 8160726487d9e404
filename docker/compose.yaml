# One H100: build the config's repository, serve it, and put a gateway in front.
#   HF_TOKEN=... docker compose -f docker/compose.yaml up --build
x-gpu: &gpu
  build: {context: .., dockerfile: docker/server.Dockerfile}
  image: headrace-server
  gpus: all
  shm_size: 2gb
  ulimits: {memlock: -1, stack: 67108864}
  environment: [HF_TOKEN]
  volumes:
    - ./config.yaml:/etc/headrace/config.yaml:ro
    - store:/store
    - hub:/root/.cache/huggingface

services:
  build:
    <<: *gpu
    command: [build, -c, /etc/headrace/config.yaml]

  triton:
    <<: *gpu
    command: [repository, launch, -c, /etc/headrace/config.yaml, --host, 0.0.0.0]
    depends_on:
      build: {condition: service_completed_successfully}
    restart: unless-stopped
    stop_grace_period: 40s

  gateway:
    build: {context: .., dockerfile: docker/gateway.Dockerfile}
    image: headrace-gateway
    command: [serve, -c, /etc/headrace/config.yaml, --host, 0.0.0.0, --allow-anonymous]
    environment: [HF_TOKEN]
    volumes:
      - ./config.yaml:/etc/headrace/config.yaml:ro
      - state:/home/headrace
    # It has no keys, so it is published only on this machine's loopback.
    ports: ["127.0.0.1:8000-8002:8000-8002"]
    restart: unless-stopped

volumes:
  hub:
  state:
  store:
