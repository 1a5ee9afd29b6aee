"""TRL: tracking a user's own trainer, and building one for `rollbook train`."""

from rollbook.errors import require_extra

for _module in ("accelerate", "datasets", "torch", "transformers", "trl"):
    require_extra(_module, "train", "training with TRL")
