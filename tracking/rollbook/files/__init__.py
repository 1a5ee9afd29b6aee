"""Reading and writing users' files, whatever they hold: text, JSON, CSV, Parquet and archives."""
