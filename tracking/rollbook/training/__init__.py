"""Tracking a training through TRL, and training on an environment."""
