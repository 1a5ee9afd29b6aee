"""The evidence folder of a training run."""
