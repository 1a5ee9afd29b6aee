"""The SQL episode store, from which everything else is derived."""
