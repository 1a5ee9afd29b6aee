"""Testing a reward before training, with answers and policies that do no work."""
