"""One module a revision, each with its own frozen tables."""
