"""The import engine: `finding` lists the sources, `staging` reads one, and `storing` stores it."""
