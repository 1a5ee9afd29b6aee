"""Recording what verl's two trainers do: `RayPPOTrainer` (V0) and `PPOTrainer` (V1, the default).

Both pass their batches through private functions, which a tracker observes during `fit`.
"""

import copy
import math
import sys
from abc import ABC, abstractmethod
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from omegaconf import OmegaConf

from rollbook.errors import InputError
from rollbook.records.episode import Episode, Turn
from rollbook.records.run import TRAINING, Run, new_run
from rollbook.rollout.datasets.dataset import row_task
from rollbook.runs.success import SuccessInference
from rollbook.training.adapter import (
    EVALUATIONS,
    METRICS,
    ROLLOUTS,
    SCORE,
    AdaptedTraining,
    Faults,
    Response,
    find_id_column,
    home_on_ray,
    join_conversations,
    number_samples,
    observing,
    reward_fields,
    rule_from_environment,
    run_to_resume,
    without_media,
)

_ADDED_COLUMNS = (
    *("uid", "raw_prompt", "index", "tools_kwargs", "interaction_kwargs", "dummy_tensor"),
    *("global_steps", "validate"),
)
"""What verl adds to a dataset's row."""
_LOOP_COLUMNS = ("agent_name", "__rollout_n__", "__do_sample__")
"""A row's columns that V1's agent loop consumes, and does not put in the queue."""
_REWARD_PARAMS = (
    *("reward.custom_reward_function.path", "reward.custom_reward_function.name"),
    *("reward.reward_manager.name", "reward.reward_model.model_path"),
)
_HYPERPARAMETERS = (
    *("algorithm.adv_estimator", "actor_rollout_ref.actor.optim.lr"),
    *("actor_rollout_ref.rollout.n", "actor_rollout_ref.rollout.temperature"),
)
_SHAPING = "shaping"
"""The term for what a reward manager adds to the score, such as DAPO's length penalty."""


class Output(NamedTuple):
    """One row of a batch. Its tokens are tensors, without padding."""

    prompt: Any
    response: Any
    mask: Any
    """1 for each token of the response that the model generated."""
    scores: Any
    """The reward, token by token."""
    extras: Mapping[str, Any]
    """What the reward function returned."""
    advantages: Any = None
    """Of the tokens that are trained on."""


class Rollout(NamedTuple):
    uid: str
    """verl's name for one use of a row, which is the rollout's group."""
    row: Mapping[str, Any]
    outputs: list[Output]
    """Several if an agent's loop gave several sequences, and none if it failed."""


class Tracker(ABC):
    """A logger of verl's `Tracking`, which also records the rollouts and the validations."""

    def __init__(self, trainer: Any) -> None:
        self._trainer, self._config = trainer, trainer.config
        self._home, self._rule = home_on_ray(), rule_from_environment()
        self._faults = Faults()
        self._training: AdaptedTraining | None = None
        # A fast tokenizer cannot be shared between threads.
        self._tokenizer = copy.deepcopy(trainer.tokenizer)
        self._id_columns = [
            find_id_column(getattr(dataset, "dataframe", None))
            for dataset in (trainer.train_dataset, trainer.val_dataset)
        ]
        self._validated: list[Rollout] = []

    @contextmanager
    def following(self) -> Iterator[None]:
        """Record the training while `fit` runs in the block."""
        with ExitStack() as self._session:
            try:
                self._observe(self._trainer, "_validate", self._on_validated, EVALUATIONS)
                self._observe(self._trainer, "_update_actor", self._on_updated, ROLLOUTS)
                self._attach()
            except AttributeError as error:
                raise InputError(
                    f"Rollbook cannot follow this version of verl ({error}): remove rollbook from "
                    "trainer.logger, and run 'rollbook import --watch' on its dumps"
                ) from None
            yield
            if self._training:
                with self._faults.catching(EVALUATIONS):
                    self._training.forget_deleted_weights()

    def log(self, data: Mapping[str, Any], step: int) -> None:
        """Called by verl's `Tracking` at the end of each step."""
        if self._training:
            self._training.wait()
            with self._faults.catching(METRICS):
                self._training.add_metrics(step, data)
            if self._training.should_stop:
                # The next step is then the last, at which verl validates, saves and returns.
                trainer, settings = self._trainer, self._config.trainer
                trainer.total_training_steps = min(trainer.total_training_steps, step + 1)
                if settings.save_freq <= 0:
                    settings.save_freq = step + 1

    @abstractmethod
    def _attach(self) -> None:
        """Observe the trainer, and call `_start` once it has loaded its checkpoint."""

    def _observe(self, owner: Any, name: str, observer: Callable[..., None], what: str) -> None:
        def observe_safely(*arguments: Any, **options: Any) -> None:
            with self._faults.catching(what):
                observer(*arguments, **options)

        self._session.enter_context(observing(owner, name, observe_safely))

    def _start(self, *_: Any) -> None:
        step, run, earlier = self._trainer.global_steps, self._describe_run(), None
        # A validation of an old checkpoint must not supersede the steps that came after it.
        if step and not self._config.trainer.get("val_only"):
            earlier = run_to_resume(run, self._home, _REWARD_PARAMS, _HYPERPARAMETERS)
        training = AdaptedTraining(
            run,
            self._home,
            self._faults,
            first_step=step,
            earlier=earlier,
            inference=SuccessInference((SCORE, 1.0)),
            rule=self._rule,
        )
        self._training = self._session.enter_context(training)
        print(f"Rollbook records run {training.run_id} in {self._home.path}", file=sys.stderr)

    def _describe_run(self) -> Run:
        config, trainer = self._config, self._trainer
        run = new_run(str(config.trainer.experiment_name), TRAINING)
        run.policy = f"hf:{config.actor_rollout_ref.model.path}"
        columns = getattr(getattr(trainer.train_dataset, "dataframe", None), "column_names", ())
        media = [config.data.get(f"{kind}_key") for kind in ("image", "video", "audio")]
        own = {
            "max_steps": trainer.total_training_steps,
            "output_dir": str(Path(config.trainer.default_local_dir).resolve()),
            "id_column": self._id_columns[0],
            "problem_columns": [name for name in media if name in columns],
        }
        settings = dict(_flattened(OmegaConf.to_container(config, resolve=True)))
        run.params = settings | {name: value for name, value in own.items() if value}
        return run

    def _store_rollouts(self, rollouts: list[Rollout]) -> None:
        step, training = self._trainer.global_steps, self._training
        assert training

        def decode_and_store() -> None:
            episodes = self._episodes(rollouts, self._id_columns[0])
            for episode, rollout in zip(episodes, rollouts, strict=True):
                episode.group = f"train-{step}-{rollout.uid}"
            episodes.sort(key=lambda episode: str(episode.group))  # verl sorts them by length
            training.add_rollouts(step, number_samples(episodes))

        training.in_background(decode_and_store)

    def _on_updated(self, *_: Any, **__: Any) -> None:
        if self._training:
            self._training.wait()

    def _on_validated(self, *_: Any, **__: Any) -> None:
        assert self._training
        self._training.wait()
        rollouts, self._validated = self._validated, []
        config, step = self._config, self._trainer.global_steps
        weights = Path(config.trainer.default_local_dir, f"global_step_{step}", "actor")
        sampling = config.actor_rollout_ref.rollout.val_kwargs
        params = {"samples": sampling.n, "temperature": sampling.temperature}
        params |= {"top_p": sampling.top_p, "max_tokens": config.data.max_response_length}
        episodes = number_samples(self._episodes(rollouts, self._id_columns[1]))
        self._training.log_checkpoint(step, weights if weights.exists() else None, episodes, params)
        self._training.forget_deleted_weights()  # as by max_actor_ckpt_to_keep

    def _episodes(self, rollouts: list[Rollout], id_column: str | None) -> list[Episode]:
        rows = {rollout.uid: rollout.row for rollout in rollouts}
        problems = {uid: self._problem(row, id_column) for uid, row in rows.items()}
        return [self._episode(rollout, *problems[rollout.uid]) for rollout in rollouts]

    def _problem(
        self, row: Mapping[str, Any], id_column: str | None
    ) -> tuple[dict[str, Any], Any, dict[str, Any]]:
        """The fields of an `Episode` that a group shares, its prompt, and its metadata."""
        own = {name: value for name, value in row.items() if name not in _ADDED_COLUMNS}
        if not own.get("extra_info"):  # verl gives a row an empty one if it has none
            own.pop("extra_info", None)
        prompt = without_media(row["raw_prompt"])
        has_media = any(not isinstance(message.get("content"), str) for message in prompt)
        media = {"raw_prompt": row["raw_prompt"]} if has_media else {}  # verl has moved them there
        fields = {
            "task": row_task(own | media, id_column),
            "scenario": own.get("data_source"),
            "truth": (own.get("reward_model") or {}).get("ground_truth"),
        }
        own.pop(self._config.data.prompt_key, None)
        return fields, prompt, own

    def _episode(
        self, rollout: Rollout, fields: dict[str, Any], prompt: Any, metadata: dict[str, Any]
    ) -> Episode:
        if not rollout.outputs:
            error = "verl's agent loop failed: its log has the reason"
            turns = [Turn(messages=prompt)]
            return Episode(**fields, metadata=without_media(metadata), turns=turns, error=error)
        parts: list[dict[str, Any]] = []
        for output in rollout.outputs:
            tokens = output.response.tolist()
            is_cut = len(tokens) >= self._config.actor_rollout_ref.rollout.response_length
            is_cut = is_cut and tokens[-1] != self._tokenizer.eos_token_id
            response = Response(
                prompt=self._decode(output.prompt.tolist()) if parts else prompt,
                prompt_length=len(output.prompt),
                tokens=tokens,
                mask=None if output.mask.all() else output.mask.tolist(),
                finish_reason="length" if is_cut else "stop",
            )
            parts.append(response.conversation(self._decode))
        last = rollout.outputs[-1]
        reward, extras = _as_float(last.scores.sum()), dict(last.extras)
        score = extras.pop("score", reward)
        fields = fields | reward_fields(reward, extras, metadata) | join_conversations(parts)
        if not math.isclose(score, reward, rel_tol=1e-6, abs_tol=1e-9):
            fields["terms"] = {SCORE: score, _SHAPING: reward - score}
        if (advantages := last.advantages) is not None:  # with GAE, each token has its own
            fields["advantage"] = _as_float(advantages.double().mean()) if len(advantages) else 0.0
        return Episode(**fields)

    def _decode(self, tokens: Sequence[int]) -> str:
        """As verl decodes a response for its reward function."""
        text: str = self._tokenizer.decode(tokens, skip_special_tokens=True)
        return text


class V0Tracker(Tracker):
    """`RayPPOTrainer`, whose batches are padded `DataProto` objects."""

    def _attach(self) -> None:
        trainer, module = self._trainer, sys.modules["verl.trainer.ppo.ray_trainer"]
        self._session.enter_context(observing(trainer, "_load_checkpoint", self._start))
        self._observe(trainer, "_get_gen_batch", self._on_prompts, ROLLOUTS)
        self._observe(module, "extract_reward", self._on_scored, ROLLOUTS)
        self._observe(module, "compute_advantage", self._on_advantages, ROLLOUTS)

    def _on_prompts(self, batch: Any, *_: Any, **__: Any) -> None:
        """The batch that is trained on lacks most of the dataset's columns."""
        columns = batch.non_tensor_batch
        self._rows = {
            uid: {name: values[index] for name, values in columns.items()}
            for index, uid in enumerate(columns["uid"])
        }

    def _on_scored(self, rewards: tuple[Any, Mapping[str, Any]], batch: Any) -> None:
        """Read now, since rejection sampling later takes the model's tokens out of the mask."""
        tensors, (scores, extras) = batch.batch, rewards
        width = tensors["prompts"].shape[1]
        prompt_lengths = tensors["attention_mask"][:, :width].sum(1).tolist()
        lengths = tensors["attention_mask"][:, width:].sum(1).tolist()
        prompts, responses, masks = (tensors[k] for k in ("prompts", "responses", "response_mask"))
        self._scored = []
        for index, uid in enumerate(batch.non_tensor_batch["uid"]):
            output = Output(
                prompt=prompts[index, width - prompt_lengths[index] :],
                response=responses[index, : lengths[index]],
                mask=masks[index, : lengths[index]],
                scores=scores[index],
                extras={name: values[index] for name, values in extras.items()},
            )
            self._scored.append(Rollout(uid, self._rows[uid], [output]))
        if batch.meta_info.get("validate"):
            self._validated += self._scored

    def _on_advantages(self, batch: Any, *_: Any, **__: Any) -> None:
        rollouts, self._scored = self._scored, []
        tokens = zip(batch.batch["advantages"], batch.batch["response_mask"], strict=True)
        for rollout, (advantages, mask) in zip(rollouts, tokens, strict=True):
            rollout.outputs[0] = rollout.outputs[0]._replace(advantages=advantages[mask.bool()])
        self._store_rollouts(rollouts)


class V1Tracker(Tracker):
    """`PPOTrainer`, whose batches are keys of a TransferQueue: `{uid}_{session}_{output}`."""

    def __init__(self, trainer: Any, agent_loop_manager: Any) -> None:
        super().__init__(trainer)
        self._agent_loop_manager = agent_loop_manager
        self._columns: dict[str, list[str]] = {}
        """The dataset's columns, by the queue's partition."""
        self._extra_names: list[str] = []
        """The extras of a colocated reward model, which are fields of their own in the queue."""
        self._validation_rows: dict[str, dict[str, Any]] = {}
        self._loop_columns: dict[str, dict[str, Any]] = {}
        """By the uid of each prompt that is being generated."""

    def _attach(self) -> None:
        trainer = self._trainer
        self._observe(self._agent_loop_manager, "generate_sequences", self._on_prompts, ROLLOUTS)
        self._observe(trainer, "_compute_advantage", self._on_advantages, ROLLOUTS)
        if trainer.reward_loop_manager.reward_loop_worker_handles is None:
            self._observe(trainer.reward_loop_manager, "compute_rm_score", self._on_model, ROLLOUTS)
            self._observe(trainer, "_compute_reward_colocate", self._on_scored, EVALUATIONS)
        else:
            self._observe(trainer.replay_buffer, "sample", self._on_sampled, EVALUATIONS)
        self._start()

    def _on_prompts(self, _: Any, batch: Any) -> None:
        is_validation = "validate" in batch
        names = [name for name in batch.keys() if name not in _ADDED_COLUMNS]  # noqa: SIM118
        queued = [name for name in names if name not in _LOOP_COLUMNS]
        self._columns["val" if is_validation else "train"] = [*queued, "raw_prompt"]
        uids = _column(batch, "uid")
        if consumed := [name for name in names if name in _LOOP_COLUMNS]:
            self._loop_columns |= dict(zip(uids, _rows(batch, consumed), strict=True))
        if is_validation:
            rows = _rows(batch, [*names, "raw_prompt"])
            self._validation_rows = dict(zip(uids, rows, strict=True))

    def _on_model(self, scored: Any, *_: Any, **__: Any) -> None:
        self._extra_names = list(scored.meta_info.get("reward_extra_keys", ()))

    def _on_sampled(self, sampled: tuple[Any, Any], *_: Any, **__: Any) -> None:
        self._on_scored(sampled[0])

    def _on_scored(self, batch: Any, *_: Any, **__: Any) -> None:
        if batch.partition_id == "val":
            sampling = self._config.actor_rollout_ref.rollout.val_kwargs
            self._validated += _with_failures(self._read(batch), self._validation_rows, sampling.n)

    def _on_advantages(self, _: Any, batch: Any, *__: Any, **___: Any) -> None:
        rollouts, size = self._read(batch), self._config.actor_rollout_ref.rollout.n
        self._store_rollouts(_with_failures(rollouts, {r.uid: r.row for r in rollouts}, size))

    def _read(self, batch: Any) -> list[Rollout]:
        import transfer_queue

        tagged = zip(batch.keys, batch.tags, strict=True)
        keys = [key for key, tag in tagged if not tag.get("is_padding")]
        if not keys:
            return []
        columns = self._columns[batch.partition_id]
        fields = ["prompts", "responses", "loss_mask", "rm_scores", "extra_fields"]
        if batch.partition_id != "val":
            fields += ["advantages", "response_mask"]
        fields = list(dict.fromkeys([*fields, *columns, *self._extra_names]))
        data = transfer_queue.kv_batch_get(
            keys=keys, partition_id=batch.partition_id, select_fields=fields
        )
        sessions = defaultdict(list)
        for key, found in zip(keys, _rows(data, fields), strict=True):
            uid, session, number = key.rsplit("_", 2)
            sessions[uid, int(session)].append((int(number), found))
        rollouts = []
        for (uid, _), numbered in sorted(sessions.items()):
            parts = [found for _, found in sorted(numbered, key=lambda pair: pair[0])]
            row = {name: parts[0][name] for name in columns}
            row |= self._loop_columns.get(uid, {})
            rollouts.append(Rollout(uid, row, list(map(self._output, parts))))
        for uid, _ in sessions:
            self._loop_columns.pop(uid, None)
        return rollouts

    def _output(self, found: Mapping[str, Any]) -> Output:
        extras = (found["extra_fields"] or {}).get("reward_extra_info") or {}
        advantages = found.get("advantages")
        return Output(
            prompt=found["prompts"],
            response=found["responses"],
            mask=found["loss_mask"],
            scores=found["rm_scores"],
            extras=extras | {name: found[name] for name in self._extra_names},
            advantages=None if advantages is None else advantages[found["response_mask"].bool()],
        )


def _with_failures(
    rollouts: list[Rollout], rows: Mapping[str, Mapping[str, Any]], size: int
) -> list[Rollout]:
    """Add the sessions that failed, which a batch lacks. `rows` are by uid, and `size` is the
    number of sessions for a row that does not set its own."""
    finished = Counter(rollout.uid for rollout in rollouts)
    return rollouts + [
        Rollout(uid, row, [])
        for uid, row in rows.items()
        for _ in range(int(row.get("__rollout_n__", size)) - finished[uid])
    ]


def _rows(data: Any, names: Sequence[str]) -> list[dict[str, Any]]:
    """These fields of a `TensorDict`, row by row."""
    columns = [_column(data, name) for name in names]
    return [dict(zip(names, values, strict=True)) for values in zip(*columns, strict=True)]


def _column(data: Any, name: str) -> Sequence[Any]:
    values = data.get(name)
    if type(values).__name__ == "NonTensorData":  # one value for all rows
        return [values.data] * len(data)
    listed: Sequence[Any] = values.unbind() if hasattr(values, "is_nested") else values.tolist()
    return listed


def _as_float(value: Any) -> float:
    """A tensor's one value by its shortest form as a float32, so that 0.1 is stored as 0.1."""
    return float(str(np.float32(value.item())))


def _flattened(settings: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Each setting that has a value, under the dotted name that verl's command line takes."""
    for name, value in settings.items():
        if isinstance(value, dict):
            yield from _flattened(value, f"{prefix}{name}.")
        elif value is not None and name != "_target_":
            yield f"{prefix}{name}", value
