FROM python:3.12.11-slim-bookworm

COPY . /rollbook
RUN pip install --no-cache-dir "/rollbook[postgres]" mlflow==3.18.2 "psycopg[binary]==3.3.11" \
    && useradd --create-home mlflow \
    && install --directory --owner=mlflow /mlflow /mlflow/artifacts

USER mlflow
WORKDIR /mlflow
