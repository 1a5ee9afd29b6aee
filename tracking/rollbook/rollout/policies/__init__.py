"""What answers a prompt: a command, a function, a model."""
