# Runs the server and its worker on one Linux machine. See docs/how-to/ops/run-with-compose.md.
#   docker compose up --detach --build && docker compose logs
name: duplex-arena

services:
  server:
    image: duplex-arena
    build:
      context: .
      dockerfile: dockerfiles/server/Dockerfile
    # A restarted worker recovers its jobs and containers by its name, so the name must be fixed.
    # The worker needs no GPU. It lists GPUs in /proc/driver/nvidia and assigns them to agents.
    command: serve --host 0.0.0.0 --name compose ${ARENA_GPUS:+--gpus=${ARENA_GPUS}}
    # Access to the Docker socket already grants root privileges on the host.
    user: "0:0"
    environment:
      HOME: /root
      TMPDIR: /run/duplex-arena
      ARENA_JUDGE_API_KEY:
      ARENA_ASR_API_KEY:
    ports:
      # Every request contains a token, so remote clients must connect through a TLS proxy.
      - 127.0.0.1:${ARENA_HTTP_PORT:-8080}:8080
    volumes:
      - data:/data
      - ${ARENA_DOCKER_SOCKET:-/var/run/docker.sock}:/var/run/docker.sock
      # The host's engine mounts each relay's socket directory, so the path must be the same there.
      - /run/duplex-arena:/run/duplex-arena
      # The path is the same as on the host, so that dataset paths in a challenge file work in both.
      - ${ARENA_DATASETS:-/srv/datasets}:${ARENA_DATASETS:-/srv/datasets}:ro
      # This empty volume lets the worker measure the engine's free space and remove old images.
      - engine-disk:${ARENA_DOCKER_ROOT:-/var/lib/docker}:ro
    healthcheck:
      test: [CMD, python, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:8080/healthz')"]
      interval: 30s
    init: true
    restart: unless-stopped
    # The worker needs this time to remove agent containers and to requeue their jobs.
    stop_grace_period: 1m

volumes:
  data:
  engine-disk:
