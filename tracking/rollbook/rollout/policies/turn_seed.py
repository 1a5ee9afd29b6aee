"""One seed for each call of a policy."""

import hashlib


def turn_seed(seed: int, sample: int, turn: int) -> int:
    """Hashed, so that a policy's draws have nothing in common with its environment's."""
    return int.from_bytes(hashlib.sha256(f"{seed}/{sample}/{turn}".encode()).digest()[:7])
