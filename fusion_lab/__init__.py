"""The stellarator: reshape a fusion plasma's boundary, with every design solved by VMEC++.

The problem is the first benchmark of Proxima Fusion's ConStellaration, under the rules of
Fusion Design Lab.
"""

from fusion_lab.environment import StellaratorEnvironment

__all__ = ["StellaratorEnvironment"]
