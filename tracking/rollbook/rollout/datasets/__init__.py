"""A dataset of prompts with its reward functions, as one more environment."""
