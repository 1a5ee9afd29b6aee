"""What the adapters for TRL, verl and slime share.

An adapter runs inside somebody's training, so it must change nothing that is trained, and its own
faults must not stop the training.
"""

import logging
import os
import re
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from itertools import pairwise
from numbers import Real
from pathlib import Path
from types import TracebackType
from typing import Any, Literal, NamedTuple

from rollbook.analysis.metric_names import standard_metrics
from rollbook.analysis.summary import MEAN_REWARD
from rollbook.errors import InputError, RollbookError, first_line
from rollbook.formats.conversations import tagged_reply, tagged_results
from rollbook.records.episode import Episode
from rollbook.records.message import ASSISTANT, USER, Message
from rollbook.records.run import TRAIN_SPLIT, Run, SuccessRule
from rollbook.records.values import plain
from rollbook.redaction import redact, redact_settings
from rollbook.rollout.datasets.dataset import ID_COLUMNS
from rollbook.rollout.datasets.environment import extras_as_fields
from rollbook.runs.success import SuccessInference
from rollbook.runs.writer import RunWriter
from rollbook.settings import Home, StrPath
from rollbook.store import runs
from rollbook.store.database import Store, StoreError
from rollbook.store.training import list_evaluations, list_trainings
from rollbook.training.active import ActiveTraining
from rollbook.training.watcher import AlertRules

SCORE = "score"
"""The name of the term that holds a reward which comes as one number."""
ROLLOUTS, EVALUATIONS, METRICS = "rollouts", "evaluations", "metrics"
_SUCCESS_VARIABLE = "ROLLBOOK_SUCCESS"
# With ChatML, the roles remain as bare lines when the special tokens are removed.
_ROLE_LINES = re.compile(r"\A\s*(?:user|tool)\n|\s*\nassistant\n\Z")

log = logging.getLogger("rollbook")


class Faults:
    """Catches the exceptions of an adapter's own code, with one warning for each kind of data."""

    def __init__(self) -> None:
        self.reasons: dict[str, str] = {}

    @contextmanager
    def catching(self, what: str) -> Iterator[None]:
        """A `StoreError` does stop the training, since everything after it would be lost."""
        try:
            yield
        except StoreError:
            raise
        except Exception as error:
            if what not in self.reasons:
                self.reasons[what] = reason = _describe(error)
                log.warning("some %s are not recorded (%s). Training continues", what, reason)


class AdaptedTraining(ActiveTraining):
    """A training that an adapter writes. When it ends, it prints what was and was not recorded."""

    def __init__(
        self,
        run: Run,
        home: Home,
        faults: Faults,
        *,
        first_step: int,
        earlier: Run | None,
        inference: SuccessInference | None,
        rule: SuccessRule | None = None,
        evidence_dir: StrPath | None = None,
        mlflow: bool = True,
        rules: AlertRules | None = None,
    ) -> None:
        """The trainer has made `first_step` updates so far. `earlier` is the run to resume, which
        takes the settings of `run`. `rule` sets each episode's success from its stored values."""
        self._faults, self._rule, self._first_step = faults, rule, first_step
        self._has_rollouts = self._has_matched_rule = False
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="rollbook-store")
        self._storing: Future[None] | None = None
        if earlier:
            provenance = earlier.provenance | run.provenance
            run = earlier.model_copy(update={"params": run.params, "provenance": provenance})
        if rule:
            run.params["success"] = str(rule)
        resume_step, rules = first_step if earlier else None, rules or AlertRules.check()
        super().__init__(run, home, resume_step, evidence_dir, mlflow, rules, inference)

    def _stop_if_overdue(self, step: int) -> None:
        """An adapter asks `should_stop` itself, where its trainer can stop."""

    def in_background(self, store: Callable[[], None]) -> None:
        """Store rollouts in a thread while the trainer computes their update, one batch at a time.

        An adapter calls `wait` before the trainer saves, so that no checkpoint lacks its rollouts.
        """

        def store_safely() -> None:
            with self._faults.catching(ROLLOUTS):
                store()

        self.wait()
        self._storing = self._thread.submit(store_safely)

    def wait(self) -> None:
        storing, self._storing = self._storing, None
        if storing:
            storing.result()

    def add_rollouts(self, step: int, episodes: list[Episode], split: str = TRAIN_SPLIT) -> None:
        """As `log_rollouts`, for episodes that have just been validated."""
        self._add(step, episodes, split)
        self._has_rollouts |= bool(episodes) and split == TRAIN_SPLIT

    def add_metrics(self, step: int, logged: Mapping[str, Any]) -> None:
        """Store the numbers that a trainer logs, under its own names and the standard ones."""
        values = {name: plain(value) for name, value in logged.items()}
        numbers: dict[str, Any] = {k: v for k, v in values.items() if isinstance(v, Real | None)}
        self.log_metrics(step, standard_metrics(numbers) | numbers)

    def saved_weights(self) -> list[tuple[Run, float | None]]:
        """The evaluations that name their weights, oldest first, each with its mean reward."""
        store, found = self._writer.store, []
        for child in list_evaluations(store, self._writer.run):
            if child.checkpoint_path:
                metrics = {each.name: each.value for each in runs.read_metrics(store, child.run_id)}
                found.append((child, metrics.get(MEAN_REWARD)))
        return found

    def forget_weights(self, evaluation: Run) -> None:
        runs.update_run(self._writer.store, evaluation, checkpoint_path=None)

    def forget_deleted_weights(self) -> None:
        for child in list_evaluations(self._writer.store, self._writer.run):
            if child.checkpoint_path and not Path(child.checkpoint_path).exists():
                self.forget_weights(child)

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> Literal[False]:
        reasons = self._faults.reasons
        try:
            self.wait()
        except StoreError as fault:
            reasons[ROLLOUTS] = _describe(fault)
            log.warning("the last rollouts are not recorded (%s)", reasons[ROLLOUTS])
        self._thread.shutdown()
        has_trained = ROLLOUTS in reasons or self._logged_step > self._first_step
        if has_trained and not self._has_rollouts:
            reason = reasons.get(ROLLOUTS, "the trainer passed none to Rollbook")
            self._writer.failure = f"no rollout after step {self._first_step} was stored ({reason})"
        try:
            super().__exit__(kind, error, traceback)
        except Exception as fault:  # the caller may not have saved its model yet
            log.warning("run %s could not be finished (%s)", self.run_id, _describe(fault))
            return False
        if kind is None:
            print(self._closing_line(), file=sys.stderr)
        return False

    def _closing_line(self) -> str:
        if failure := self._writer.failure:
            return f"Rollbook failed to record run {self.run_id}: {failure}."
        where = f"Its evidence is in {self.evidence_dir}"
        if missing := " and ".join(self._faults.reasons):
            return f"Rollbook's run {self.run_id} lacks some {missing}. {where}"
        return f"Rollbook has recorded run {self.run_id}. {where}"

    def _store(self, writer: RunWriter, episodes: list[Episode]) -> list[int]:
        if (rule := self._rule) and episodes:
            for episode in episodes:
                own = {"total_reward": episode.total_reward} | episode.outcomes | episode.terms
                episode.success = rule.holds(own.get(rule.name or ""))
            if rule.name and not self._has_matched_rule:
                self._has_matched_rule = True
                if all(episode.success is None for episode in episodes):
                    problem = f"{_SUCCESS_VARIABLE} names {rule.name}, and no reward returned that"
                    log.warning("%s: set success afterwards with 'rollbook rescore'", problem)
        return super()._store(writer, episodes)


def _describe(error: Exception) -> str:
    kind = "" if isinstance(error, RollbookError) else f"{type(error).__name__}: "
    return redact(kind + first_line(error))


def home_on_ray() -> Home:
    """The home of a trainer that runs as a Ray actor, where a job's working directory is a copy."""
    home = Home.locate()
    if "runtime_resources" in home.path.parts and not home.database_url:
        raise InputError(
            f"Rollbook would record this training in {home.path}, which Ray deletes after the job: "
            "set ROLLBOOK_HOME to a lasting folder in the env_vars of Ray's runtime environment"
        )
    return home


def rule_from_environment() -> SuccessRule | None:
    """The success rule of a trainer that is started from a command line, and has no `success=`."""
    if not (text := os.environ.get(_SUCCESS_VARIABLE)):
        return None
    if rule := SuccessRule.parse(text):
        return rule
    raise InputError(f"{_SUCCESS_VARIABLE} is {text!r}: give none, or NAME>=X such as acc>=1")


def run_to_resume(
    run: Run,
    home: Home,
    reward_params: Iterable[str],
    other_params: Iterable[str] = (),
    run_id: str | None = None,
) -> Run | None:
    """The stored training that `run` continues, or None if `run` is to be a new one.

    It has the same label, and that `run_id` or else the same `output_dir`. A change in one of the
    `reward_params` starts a new run, and a change in the `other_params` gets a warning.
    """
    try:
        with Store(home) as store:
            stored = list_trainings(store)
    except InputError:  # there is no store yet
        stored = []
    params = redact_settings(run.params)
    if run_id:
        stored = [each for each in stored if each.run_id == run_id]
        if not stored:
            log.warning("starting a new run: this checkpoint's run %s is not in the store", run_id)
    else:
        folder = params.get("output_dir")
        stored = [each for each in stored if folder and each.params.get("output_dir") == folder]
    if not (earlier := next((each for each in stored if each.label == run.label), None)):
        return None

    def changes(names: Iterable[str]) -> str:
        values = ((name, earlier.params.get(name), params.get(name)) for name in names)
        return "; ".join(f"{name} was {a}, and is {b}" for name, a, b in values if a != b)

    if changed := changes(reward_params):
        message = "starting a new run, because the reward of run %s differs: %s"
        log.warning(message, earlier.run_id, changed)
        return None
    if changed := changes(other_params):
        log.warning("resuming run %s with different settings: %s", earlier.run_id, changed)
    return earlier


@contextmanager
def observing(owner: Any, name: str, observer: Callable[..., None]) -> Iterator[None]:
    """Within the block, pass the result and then the arguments of each call of `owner.name` to
    `observer`. The owner is an object or a module."""
    original, was_own = getattr(owner, name), name in vars(owner)

    def observed(*arguments: Any, **options: Any) -> Any:
        result = original(*arguments, **options)
        observer(result, *arguments, **options)
        return result

    setattr(owner, name, observed)
    try:
        yield
    finally:
        if was_own:
            setattr(owner, name, original)
        else:
            delattr(owner, name)


def find_id_column(dataset: Any) -> str | None:
    """The column that names a Hugging Face dataset's tasks, as in `evaluate`.

    An `id` that several different rows share names no task, so `evaluate` refuses it. A training
    names those rows by their content.
    """
    names = getattr(dataset, "column_names", None) or ()
    columns = {name.strip().lower(): name for name in names}
    column: str | None = next((columns[name] for name in ID_COLUMNS if name in columns), None)
    if column and column.strip().lower() == "id" and hasattr(dataset, "__len__"):
        ids = [repr(value) for value in dataset[column]]
        if len(set(ids)) < len(ids) and len(set(ids)) < len(set(map(repr, dataset))):
            return None
    return column


def number_samples(episodes: list[Episode]) -> list[Episode]:
    """Number the episodes of each group from 0, or of each task if they have no groups."""
    counts: Counter[str | None] = Counter()
    for episode in episodes:
        key = episode.group or episode.task
        episode.sample = counts[key]
        counts[key] += 1
    return episodes


def float32_values(values: Iterable[Any]) -> list[float]:
    """NumPy's numbers by their shortest decimal form, so that a float32 0.1 is stored as 0.1."""
    return [float(str(value)) for value in values]


def without_media(value: Any) -> Any:
    """A plain copy, with a mark such as `<Image>` in place of each image or other object."""
    return plain(value, lambda unknown: f"<{type(unknown).__name__}>")


def reward_fields(
    reward: float | None, extras: Mapping[str, Any], metadata: Mapping[str, Any]
) -> dict[str, Any]:
    """The fields of an `Episode` for one reward, and for what its function returned beside it."""
    fields = extras_as_fields(without_media(extras))
    fields["metadata"] = without_media(metadata) | fields["metadata"]
    return fields | {"total_reward": reward, "terms": {SCORE: reward}}


def generated_spans(mask: Sequence[int]) -> Iterator[slice]:
    """The spans of a loss mask that are ones, which are the model's turns."""
    changes = enumerate(pairwise([0, *mask, 0]))
    edges = [index for index, (before, after) in changes if before != after]
    return map(slice, edges[::2], edges[1::2])


class Response(NamedTuple):
    """What followed a prompt, as one sequence of tokens that may hold tool results too."""

    prompt: str | list[Message]
    prompt_length: int
    tokens: Sequence[int]
    mask: Sequence[int] | None
    """1 for each of the `tokens` that the model generated. None if it generated all."""
    finish_reason: str | None

    @property
    def is_one_turn(self) -> bool:
        return self.model_spans() == [slice(0, len(self.tokens))]

    def model_spans(self) -> list[slice]:
        """The model speaks first, so leading zeros are its own tokens, left out of the loss."""
        spans = list(generated_spans(self.mask)) if self.mask else []
        if not spans:
            return [slice(0, len(self.tokens))]
        return [slice(0, spans[0].stop), *spans[1:]]

    def conversation(self, decode: Callable[[Sequence[int]], str]) -> dict[str, Any]:
        """The `turns` and `last_messages` of an `Episode`."""
        spans, prompt = self.model_spans(), self.prompt
        if self.is_one_turn:
            asked = {"prompt" if isinstance(prompt, str) else "messages": prompt}
            turn = asked | {"completion": decode(self.tokens)} | self._counts(spans[0])
            return {"turns": [turn | {"finish_reason": self.finish_reason}]}
        history = [{"role": USER, "content": prompt}] if isinstance(prompt, str) else list(prompt)
        turns, newest = [], []
        next_starts = [*(span.start for span in spans[1:]), len(self.tokens)]
        for span, next_start in zip(spans, next_starts, strict=True):
            reply = tagged_reply(decode(self.tokens[span]))
            calls = reply.get("tool_calls", [])
            turn = {"messages": history, "completion": reply["content"], "tool_calls": calls}
            turn["finish_reason"] = "tool_calls" if calls else "stop"
            turns.append(turn | self._counts(span))
            answer = _ROLE_LINES.sub("", decode(self.tokens[span.stop : next_start]))
            newest = [
                reply | {"role": ASSISTANT},
                *(tagged_results(USER, answer) if answer else ()),
            ]
            history = history + newest
        if self.finish_reason != "stop":
            turns[-1]["finish_reason"] = self.finish_reason
        return {"turns": turns, "last_messages": newest if len(newest) > 1 else []}

    def _counts(self, span: slice) -> dict[str, Any]:
        return {
            "input_tokens": self.prompt_length + span.start,
            "output_tokens": span.stop - span.start,
        }


def join_conversations(parts: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """Merge the conversations of one rollout, which has several if its context was compacted.

    All their turns are kept, and the other fields of the last one.
    """
    return parts[-1] | {"turns": [turn for part in parts for turn in part["turns"]]}
