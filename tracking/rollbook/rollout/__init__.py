"""Running episodes: the environment and policy interfaces, and the loop between them."""
