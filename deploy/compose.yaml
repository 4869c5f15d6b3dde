# PDSPEC_CLUSTER_TOKEN=... docker compose -f deploy/compose.yaml up --scale decode=2
# For GPUs, build Dockerfile.cuda instead, and give each worker one with `gpus`.
name: pdspec

x-common: &common
  build: {context: .., dockerfile: deploy/Dockerfile.cpu}
  restart: unless-stopped
  stop_grace_period: 40s
  environment:
    PDSPEC_CLUSTER_TOKEN: ${PDSPEC_CLUSTER_TOKEN:?set it to any secret}
    PDSPEC_API_KEY: ${PDSPEC_API_KEY:-}
    HF_TOKEN: ${HF_TOKEN:-}

x-worker: &worker
  <<: *common
  shm_size: 1gb
  volumes: ["cache:/cache"]

services:
  prefill:
    <<: *worker
    command: serve --disaggregation-mode prefill --host 0.0.0.0 --model ${MODEL:-HuggingFaceTB/SmolLM2-360M-Instruct}
  decode:
    <<: *worker
    command: serve --disaggregation-mode decode --host 0.0.0.0 --model ${MODEL:-HuggingFaceTB/SmolLM2-360M-Instruct}
  balancer:
    <<: *common
    command: lb --prefill http://prefill:30000 --decode http://decode:30000 --host 0.0.0.0
    ports: ["127.0.0.1:8000:8000"]

volumes:
  cache:
