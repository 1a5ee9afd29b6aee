"""Users' reward functions: calling each in its own style, and reading what it returns."""
