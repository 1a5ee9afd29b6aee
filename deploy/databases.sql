-- The roles and databases, made once by the administrator with psql 15 or newer.
-- Rollbook and MLflow each create their own tables when they first write.
\set ON_ERROR_STOP on
-- A statement that failed would otherwise go into the server's log with its password.
SET log_min_error_statement = panic;
SET log_statement = none;

\getenv rollbook_password ROLLBOOK_DB_PASSWORD
\getenv mlflow_password MLFLOW_DB_PASSWORD
\getenv analyst_password ANALYST_DB_PASSWORD
BEGIN;
CREATE ROLE rollbook LOGIN PASSWORD :'rollbook_password';
CREATE ROLE mlflow LOGIN PASSWORD :'mlflow_password';
CREATE ROLE analyst LOGIN PASSWORD :'analyst_password';
COMMIT;

-- Two databases, since MLflow has tables with the names of Rollbook's views.
CREATE DATABASE rollbook OWNER rollbook;
CREATE DATABASE mlflow OWNER mlflow;
REVOKE ALL ON DATABASE rollbook, mlflow FROM PUBLIC;
GRANT CONNECT ON DATABASE rollbook TO analyst, mlflow;

\connect rollbook
REVOKE CREATE ON SCHEMA public FROM PUBLIC;
-- Covers the views that Rollbook has yet to create, in later versions too.
ALTER DEFAULT PRIVILEGES FOR ROLE rollbook IN SCHEMA public GRANT SELECT ON TABLES TO analyst;
-- The explorer runs within the MLflow server. It reads, and adds the marks that people make.
ALTER DEFAULT PRIVILEGES FOR ROLE rollbook IN SCHEMA public GRANT SELECT, INSERT ON TABLES TO mlflow;
