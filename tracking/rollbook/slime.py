"""The logging hooks of slime, and of miles, which has the same ones:

    --custom-rollout-log-function-path rollbook.slime.log_rollouts
    --custom-eval-rollout-log-function-path rollbook.slime.log_evaluation

Both return False, so that the trainer goes on to its own logging.
"""

import inspect
import logging
import sys
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from statistics import fmean
from typing import Any

from rollbook.analysis.metric_names import LENGTH, REWARD, TRUNCATION
from rollbook.errors import TrainingStopped
from rollbook.records.episode import Episode
from rollbook.records.run import TRAINING, Run, new_run
from rollbook.rollout.datasets.dataset import row_task
from rollbook.runs.success import SuccessInference
from rollbook.settings import Home
from rollbook.training.active import pausing_gc
from rollbook.training.adapter import (
    EVALUATIONS,
    METRICS,
    ROLLOUTS,
    SCORE,
    AdaptedTraining,
    Faults,
    Response,
    home_on_ray,
    join_conversations,
    number_samples,
    reward_fields,
    rule_from_environment,
    run_to_resume,
    without_media,
)

__all__ = ["log_evaluation", "log_rollouts"]

_REWARD_PARAMS = ("rm_type", "custom_rm_path", "reward_key")
_HYPERPARAMETERS = ("advantage_estimator", "lr", "n_samples_per_prompt", "rollout_temperature")
_EVALUATION_HOOK = f"{__name__}.log_evaluation"
_ID_KEYS = ("task_id", "instance_id")
_FINISH_REASONS = {
    "completed": "stop",
    "truncated": "length",
    "aborted": "abort",
    "failed": "error",
}

log = logging.getLogger("rollbook")


def log_rollouts(
    rollout_id: int,
    args: Any,
    samples: Sequence[Any],
    rollout_extra_metrics: Mapping[str, Any] | None,
    rollout_time: float,
) -> bool:
    """Store a rollout's samples as the training step `rollout_id + 1`."""
    metrics = {**(rollout_extra_metrics or {}), "perf/rollout_time": rollout_time}
    _tracker_of(args, is_rollout=True).log_rollouts(rollout_id + 1, samples, metrics)
    return False


def log_evaluation(
    rollout_id: int,
    args: Any,
    data: Mapping[str, Mapping[str, Any]],
    extra_metrics: Mapping[str, Any] | None,
) -> bool:
    """Store an evaluation, with the samples of all its datasets, as a checkpoint."""
    _tracker_of(args, is_rollout=False).log_evaluation(rollout_id, data, extra_metrics or {})
    return False


class _Tracker:
    """The training of one process. slime signals neither its start nor its end, so the run starts
    with the first call and is finished with the last one. An unforeseen evaluation reopens it."""

    def __init__(self, args: Any) -> None:
        self.args, self._home, self._rule = args, home_on_ray(), rule_from_environment()
        self._faults, self._planned_steps = Faults(), _planned_steps(args)
        self._training: AdaptedTraining | None = None
        self._run_id: str | None = None
        self._last_step: int | None = None
        """The step of the latest rollout that this process has logged."""
        self._has_evaluated = self._has_warned = False

    @property
    def is_finished(self) -> bool:
        return self._run_id is not None and self._training is None

    def log_rollouts(self, step: int, samples: Sequence[Any], metrics: dict[str, Any]) -> None:
        training, self._last_step = self._open(step - 1), step
        training.wait()
        stops = training.should_stop
        episodes = []
        # Not in the background, since the trainer goes on to edit its samples.
        with self._faults.catching(ROLLOUTS), pausing_gc():
            rewards = [_reward(sample, self._setting("reward_key")) for sample in samples]
            episodes = self._episodes(samples, rewards, step=step)
            self._check_tasks(episodes)

        def store() -> None:
            training.add_rollouts(step, episodes)
            with self._faults.catching(METRICS):
                training.add_metrics(step, metrics | _standard_metrics(episodes))

        training.in_background(store)
        if stops:  # a hook can neither save a checkpoint nor end the loop
            self._training = None
            training.finish()
            raise TrainingStopped(f"ROLLBOOK_STOP_ON has stopped run {training.run_id}")
        if not self._evaluation_follows(step):
            self._finish_if_last(step)

    def log_evaluation(
        self, rollout_id: int, data: Mapping[str, Mapping[str, Any]], metrics: Mapping[str, Any]
    ) -> None:
        step = rollout_id if self._is_baseline(rollout_id) else rollout_id + 1
        reached = step if self._last_step is None else self._last_step
        training, self._has_evaluated = self._open(reached), True
        training.wait()
        with self._faults.catching(EVALUATIONS):
            episodes, means = [], {}
            for name, found in data.items():
                rewards = found["rewards"]
                episodes += self._episodes(found.get("samples") or (), rewards, dataset=name)
                means[f"eval/{name}"] = fmean(each or 0 for each in rewards) if rewards else None
            training.add_metrics(step, {**metrics, **means})
            if episodes:
                training.log_checkpoint(step, self._weights(step), number_samples(episodes))
        self._finish_if_last(step if self._evaluation_follows(reached) else reached)

    def _setting(self, name: str) -> Any:
        """None for an argument that this trainer or version does not have."""
        return getattr(self.args, name, None)

    def _evaluation_follows(self, step: int) -> bool:
        """Whether `log_evaluation` will be called after the last step."""
        interval = self._setting("eval_interval")
        is_hooked = self._setting("custom_eval_rollout_log_function_path") == _EVALUATION_HOOK
        ends_epoch = self._setting("num_rollout") is None
        return bool(is_hooked and interval and (ends_epoch or step % interval == 0))

    def _is_baseline(self, rollout_id: int) -> bool:
        """The evaluation before a rollout has the same id as the one after its update."""
        if self._last_step is None:
            return True
        # miles can evaluate snapshots in the background, and report the first one late.
        is_late = self._setting("eval_uses_snapshots") and not self._has_evaluated
        return bool(is_late and rollout_id == 0 and not self._setting("skip_eval_before_train"))

    def _open(self, step: int) -> AdaptedTraining:
        if self._training is None:
            run, earlier = self._describe_run(), None
            # A job that only evaluates must not supersede the steps after its checkpoint.
            if self._run_id or (step and self._planned_steps != 0):
                compared = _REWARD_PARAMS, _HYPERPARAMETERS
                earlier = run_to_resume(run, self._home, *compared, run_id=self._run_id)
            self._training = AdaptedTraining(
                run,
                self._home,
                self._faults,
                first_step=step,
                earlier=earlier,
                inference=SuccessInference((SCORE, 1.0)),
                rule=self._rule,
            )
            if not self._run_id:
                where = f"run {self._training.run_id} in {self._home.path}"
                print(f"Rollbook records {where}", file=sys.stderr)
            self._run_id = self._training.run_id
        return self._training

    def _finish_if_last(self, step: int) -> None:
        if self._training and self._planned_steps is not None and step >= self._planned_steps:
            training, self._training = self._training, None
            training.__exit__(None, None, None)

    def _describe_run(self) -> Run:
        folder = self._setting("save") and Path(self.args.save).resolve()
        run = new_run(folder.name if folder else "slime", TRAINING)
        run.policy = self._setting("hf_checkpoint") and f"hf:{self.args.hf_checkpoint}"
        run.env = self._setting("prompt_data") and Path(str(self.args.prompt_data)).name
        own = {
            "max_steps": self._planned_steps,
            "output_dir": folder and str(folder),
            "problem_columns": self._setting("multimodal_keys"),
        }
        settings = without_media(vars(self.args)) | own
        run.params = {name: value for name, value in settings.items() if value is not None}
        return run

    def _weights(self, step: int) -> Path | None:
        """This step's checkpoint folder, if it exists. Megatron counts its steps from 0."""
        path = Path(self._setting("save") or "", f"iter_{step - 1:07d}")
        return path if self._setting("save") and path.exists() else None

    def _episodes(
        self,
        samples: Sequence[Any],
        rewards: Sequence[float | None],
        *,
        step: int | None = None,
        dataset: str | None = None,
    ) -> list[Episode]:
        """Samples that share a `rollout_id` are parts of one episode. Evaluations lack a step."""
        rollouts = defaultdict(list)
        for position, pair in enumerate(zip(samples, rewards, strict=bool(samples))):
            shared = getattr(pair[0], "rollout_id", None)
            rollouts[position if shared is None else (pair[0].group_index, shared)].append(pair)
        episodes, tasks = [], dict[str, str]()
        for parts in rollouts.values():
            first, group = parts[0][0], None
            if step is not None and first.group_index is not None:
                group = f"train-{step}-{first.group_index}"
            # An agent may rewrite its sample's prompt, so a group takes its first sample's task.
            task = tasks[group] if group in tasks else self._task(first)
            if group:
                tasks[group] = task
            source = dataset or (first.metadata or {}).get("source_name")
            episodes.append(self._episode(parts, task=task, group=group, scenario=source))
        return number_samples(episodes)

    def _task(self, sample: Any) -> str:
        metadata = sample.metadata or {}
        if key := next((key for key in _ID_KEYS if metadata.get(key) is not None), None):
            return row_task(metadata, key)
        row = {
            self._setting("input_key") or "prompt": sample.prompt,
            self._setting("label_key") or "label": sample.label,
            "multimodal_inputs": sample.multimodal_inputs or None,
        }
        return row_task(row, None)

    def _episode(self, parts: Sequence[tuple[Any, float | None]], **fields: Any) -> Episode:
        samples, rewards = [sample for sample, _ in parts], [reward for _, reward in parts]
        last, reward = parts[-1]
        metadata = dict(last.metadata or {})
        if len(set(rewards)) > 1:
            reward = fmean(each for each in rewards if each is not None)
            metadata["part_rewards"] = rewards
        if versions := [version for sample in samples for version in sample.weight_versions]:
            metadata |= {"weight_version": versions[-1], "weight_versions": versions}
        if all(getattr(sample, "remove_sample", False) for sample in samples):
            metadata["trained"] = False
        extras = dict(last.reward) if isinstance(last.reward, Mapping) else {}
        if extras.get("score") == reward:
            extras.pop("score", None)
        fields |= reward_fields(reward, extras, metadata)
        fields |= join_conversations(list(map(self._conversation, samples)))
        if reward is None and last.reward is None:
            fields["error"] = f"the sample is {last.status.value}, and has no reward"
        elif last.status.value == "truncated":
            fields["status"] = "truncated"
        return Episode(**fields, truth=last.label)

    def _conversation(self, sample: Any) -> dict[str, Any]:
        start = max(len(sample.tokens) - sample.response_length, 0)
        mask = sample.loss_mask if sample.tokens and 0 in (sample.loss_mask or ()) else None
        response = Response(
            prompt=without_media(sample.prompt),
            prompt_length=start,
            tokens=sample.tokens[start:] if mask else range(sample.response_length),
            mask=mask,
            finish_reason=_FINISH_REASONS.get(sample.status.value),
        )
        if response.is_one_turn:
            return response.conversation(lambda _: sample.response)
        return response.conversation(self._decode)

    def _decode(self, tokens: Sequence[int]) -> str:
        text: str = self._tokenizer.decode(tokens, skip_special_tokens=True)
        return text

    @cached_property
    def _tokenizer(self) -> Any:
        """Only a tool loop needs it, to tell the model's text from the tools' by the loss mask."""
        from transformers import AutoTokenizer

        # As slime has already loaded it.
        return AutoTokenizer.from_pretrained(self.args.hf_checkpoint, trust_remote_code=True)

    def _check_tasks(self, episodes: Sequence[Episode]) -> None:
        is_one_task = len({each.task for each in episodes}) == 1 < len({e.group for e in episodes})
        if is_one_task and not self._has_warned:
            self._has_warned = True
            log.warning(
                "every group has the same prompt and label, and so is stored as one task: if they "
                "are different problems, give each row a task_id in its metadata"
            )


_trackers: dict[tuple[Path, str | None], _Tracker] = {}
"""By the home, and the folder of the trainer's checkpoints."""


def _tracker_of(args: Any, *, is_rollout: bool) -> _Tracker:
    key = Home.locate().path, getattr(args, "save", None)
    if key not in _trackers or (is_rollout and _trackers[key].is_finished):
        _trackers[key] = _Tracker(args)
    return _trackers[key]


def _planned_steps(args: Any) -> int | None:
    """With `--num-epoch` the hook's arguments lack the number, but its caller can compute it."""
    if (steps := getattr(args, "num_rollout", None)) is not None:
        return int(steps)
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        manager = frame.f_locals.get("self")
        if getattr(args, "num_epoch", None) and hasattr(manager, "get_num_rollout_per_epoch"):
            return int(manager.get_num_rollout_per_epoch() * args.num_epoch)  # type: ignore[union-attr]
    return None


def _reward(sample: Any, key: str | None) -> float | None:
    """None also for a dictionary that the user's own post-processing turns into a reward."""
    reward = sample.reward.get(key) if isinstance(sample.reward, Mapping) else sample.reward
    return None if reward is None else float(reward)


def _standard_metrics(episodes: Sequence[Episode]) -> dict[str, float | None]:
    """slime computes these only after the hook, or in another process."""
    lengths = (sum(turn.output_tokens or 0 for turn in each.turns) for each in episodes)
    return {
        REWARD: _mean(each.total_reward for each in episodes),
        LENGTH: _mean(lengths),
        TRUNCATION: _mean(each.status == "truncated" for each in episodes),
    }


def _mean(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return fmean(known) if known else None
