"""From the paths that a user names to stored runs: each source whole, once, or not at all."""
