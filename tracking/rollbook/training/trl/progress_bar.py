"""How `rollbook train` shows its progress: on stderr, and in one line."""

import sys
from typing import Any

from tqdm import tqdm
from transformers import TrainerCallback

_LINES_IN_A_LOG = 20


class ProgressBar(TrainerCallback):  # type: ignore[misc]
    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._bar = tqdm(
            desc="GRPO", total=state.max_steps, initial=state.global_step, leave=False, disable=None
        )

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._bar.update()

    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, Any], **_: Any) -> None:
        if logs.get("reward") is None:
            return
        reward = f"reward {logs['reward']:.3f}"
        self._bar.set_postfix_str(reward)
        if (
            self._bar.disable
            and state.global_step % max(state.max_steps // _LINES_IN_A_LOG, 1) == 0
        ):
            print(f"step {state.global_step} of {state.max_steps}: {reward}", file=sys.stderr)

    def on_train_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._bar.close()
