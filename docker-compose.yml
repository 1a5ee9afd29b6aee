# PostgreSQL and an MLflow server with the explorer for a team, on this machine's loopback. See docs/team.md.
services:
  postgres:
    image: postgres:17.6-bookworm
    restart: unless-stopped
    environment:
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?choose a password for the administrator}
      ROLLBOOK_DB_PASSWORD: ${ROLLBOOK_DB_PASSWORD:?choose a password for those who write runs}
      MLFLOW_DB_PASSWORD: ${MLFLOW_DB_PASSWORD:?choose a password for the MLflow server}
      ANALYST_DB_PASSWORD: ${ANALYST_DB_PASSWORD:?choose a password for those who only read}
    ports:
      - "127.0.0.1:${POSTGRES_PORT:-5432}:5432"
    shm_size: 256mb
    volumes:
      - postgres:/var/lib/postgresql/data
      - ./deploy/databases.sql:/docker-entrypoint-initdb.d/databases.sql:ro
    healthcheck:
      # Over TCP, which stays closed until the databases are set up.
      test: [CMD, pg_isready, --host=127.0.0.1, --port=5432, --username=postgres]
      interval: 5s
      timeout: 5s
      retries: 12

  mlflow:
    build:
      context: .
      dockerfile: deploy/mlflow.Dockerfile
    restart: unless-stopped
    depends_on:
      postgres:
        condition: service_healthy
    command:
      - mlflow
      - server
      - --host=0.0.0.0  # within the container: `ports` decides who can reach it
      - --port=5000
      - --workers=2
      - --app-name=rollbook  # MLflow, with the explorer at /rollbook/
      - --backend-store-uri=postgresql+psycopg://mlflow@postgres:5432/mlflow
      - --artifacts-destination=/mlflow/artifacts
    environment:
      # Not in the URI, where it would need escaping and show in the list of processes.
      PGPASSWORD: ${MLFLOW_DB_PASSWORD:?choose a password for the MLflow server}
      ROLLBOOK_DATABASE_URL: postgresql://mlflow@postgres:5432/rollbook
      MLFLOW_DISABLE_TELEMETRY: "true"
      MLFLOW_MODEL_CATALOG_URI: ""
      MLFLOW_SERVER_ENABLE_JOB_EXECUTION: "false"
    ports:
      - "127.0.0.1:${MLFLOW_PORT:-5000}:5000"
    volumes:
      - artifacts:/mlflow/artifacts
    healthcheck:
      test:
        - CMD
        - python
        - -c
        - from urllib.request import urlopen; urlopen("http://127.0.0.1:5000/health", timeout=4)
      interval: 10s
      timeout: 5s
      retries: 6
      start_period: 60s

volumes:
  postgres:
  artifacts:
