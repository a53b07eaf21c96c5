# Servers for the examples and tests. Docker picks free loopback ports, which
# `scripts/with-services` reads with `docker compose port`.
services:
  rabbitmq:
    image: rabbitmq:4.2-management
    ports:
      - "127.0.0.1::5672"
      - "127.0.0.1::15672"
    healthcheck:
      # As root, the check could create an Erlang cookie that the server cannot read.
      test: ["CMD", "gosu", "rabbitmq", "rabbitmq-diagnostics", "-q", "check_port_connectivity"]
      interval: 2s
      timeout: 10s
      retries: 60
  postgres:
    image: postgres:18
    command: ["postgres", "-c", "max_connections=300"]
    environment:
      POSTGRES_PASSWORD: postgres
    ports:
      - "127.0.0.1::5432"
    healthcheck:
      test: ["CMD", "pg_isready", "--host", "127.0.0.1", "--username", "postgres"]
      interval: 1s
      timeout: 5s
      retries: 60
