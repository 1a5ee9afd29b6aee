"""Playing episodes: the contracts of environment and policy, and the one loop between them."""
