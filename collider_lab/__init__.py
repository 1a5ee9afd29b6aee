"""The collider: find a hidden particle, and state its mass, decay channel and spin.

A teaching model with real statistics, not a detector simulation.
"""

from collider_lab.environment import ColliderEnvironment

__all__ = ["ColliderEnvironment"]
