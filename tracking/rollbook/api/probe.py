"""`probe`: testing a reward function or an environment before training, with no model."""

from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import islice
from typing import Any

from rollbook.api.episodes import episodes
from rollbook.errors import InputError, refuse_options
from rollbook.publish.publisher import Publisher
from rollbook.records.episode import Episode
from rollbook.records.run import PROBE_FINDINGS, Run, new_run
from rollbook.redaction import redact_settings
from rollbook.rollout.datasets.environment import DatasetConfig
from rollbook.rollout.loading import EnvConfig, EnvLike, load_env
from rollbook.rollout.rewards.inputs import RewardInput
from rollbook.rollout.rewards.scorer import RewardsLike
from rollbook.rollout.settings import RolloutSettings, check_limits
from rollbook.runs.results import RunResult, locate_runs, named_run
from rollbook.runs.success import check_rule, success_flags
from rollbook.runs.writer import RunWriter
from rollbook.scoring.probe import dataset as on_dataset
from rollbook.scoring.probe import environment as on_environment
from rollbook.scoring.probe.results import CATEGORIES, Probe, ProbeFinding, probe_text
from rollbook.settings import Home, StrPath
from rollbook.store.database import Store
from rollbook.store.reader import read_episodes
from rollbook.store.selection import Selection

_STORED_AT_ONCE, _HONEST_EPISODES = 250, 2000


@dataclass(frozen=True, repr=False)
class ProbeResult:
    run: Run
    """The probe's run. It holds the attempts, each in the group that its finding's `kind` names."""
    exploits: tuple[ProbeFinding, ...]
    partial_credit: tuple[ProbeFinding, ...]
    false_rejections: tuple[ProbeFinding, ...]
    crashes: tuple[ProbeFinding, ...]
    tried: tuple[str, ...]
    notes: tuple[str, ...]

    def as_dict(self) -> dict[str, Any]:
        """What `--json` prints."""
        lists = {str(name): [one.as_dict() for one in getattr(self, name)] for name in CATEGORIES}
        return {"run_id": self.run.run_id, **lists, "tried": [*self.tried], "notes": [*self.notes]}

    def __repr__(self) -> str:
        findings = [one for name in CATEGORIES for one in getattr(self, name)]
        return probe_text(self.run, findings, self.tried, self.notes)


def probe(
    env: EnvLike | None = None,
    *,
    dataset: Any = None,
    reward: RewardsLike | None = None,
    template: str | None = None,
    from_run: str | RunResult | None = None,
    success: str | None = None,
    env_args: Mapping[str, Any] | None = None,
    seeds: str | Iterable[int] | None = None,
    timeout: float | None = None,
    max_calls: int | None = None,
    label: str = "probe",
    home: StrPath | None = None,
    mlflow: bool = True,
    **options: Any,
) -> ProbeResult:
    """Look for answers, or policies, that are rewarded without doing the work.

    Give `dataset` and `reward`, or `env`, as for `evaluate`. The arguments are the options of
    `rollbook probe`, with `from_run` for `--from`.
    """
    if (env is None) == (dataset is None):
        raise InputError("give either --dataset with --reward, or --env")
    run = new_run(label, "probe")
    rollout = {
        name: options.pop(name, None) for name in ("scenario", "difficulty", "mode", "max_steps")
    }
    options["judge_base_url"] = options.pop("base_url", None) or options.get("judge_base_url")
    config = EnvConfig.from_options(
        env, env_args, None, timeout, dataset=dataset, reward=reward, **options
    )
    if "judge" not in config.saved:
        refuse_options("--reward judge", max_calls=max_calls)
    if isinstance(config.env, DatasetConfig):
        refuse_options("an environment", seeds=seeds, **rollout)
        check_limits(timeout)
        limit = timeout or on_dataset.DEFAULT_TIMEOUT_S
        found = on_dataset.probe_dataset(
            config.env, template, _solved(from_run, success, home), limit, max_calls
        )
        run.env, run.env_version = config.env.dataset.name, config.env.dataset.content_hash
        run.params = {"rewards": list(config.env.rewards), "template": template}
    else:
        refuse_options("a dataset", template=template, timeout=timeout, success=success)
        source = load_env(config)
        with source.open() as instance:
            rollout["max_steps"] = rollout["max_steps"] or min(
                instance.max_steps, on_environment.MAX_STEPS
            )
            seeds = on_environment.DEFAULT_SEEDS if seeds is None else seeds
            workers = source.limit_workers(None)
            settings = RolloutSettings.check(instance, seeds, workers=workers, **rollout)
            run = run.model_copy(update=source.describe(instance, settings.scenario))
        honest = episodes(from_run, limit=_HONEST_EPISODES, home=home)[:] if from_run else None
        found = on_environment.probe_environment(source, settings, honest)
        run.params = source.params()
    return _store(run, found, Home.locate(home), mlflow)


def _solved(
    run: str | RunResult | None, success: str | None, home: StrPath | None
) -> dict[str, str]:
    """A successful completion for each task that has one."""
    if run is None:
        refuse_options("--from RUN", success=success)
        return {}
    found: Iterable[Episode] = episodes(run, succeeded=True, home=home)
    if success is not None:
        place, [reference] = locate_runs([run], home)
        with Store(place) as store:
            stored = named_run(store, reference)
            flags = success_flags(store, stored, check_rule(store, [stored], success))
            chosen = Selection.of_ids([episode_id for episode_id, flag in flags.items() if flag])
            found = [episode for _, episode in read_episodes(store, chosen)]
    solved = {str(one.task): RewardInput([], {}).with_replies_of(one).completion for one in found}
    if not any(solved.values()):
        raise InputError(
            "--from: that run has no successful completion: name another run, or say what success "
            "is with --success 'NAME>=X'"
        )
    return {task: text for task, text in solved.items() if text}


def _store(run: Run, found: Probe, home: Home, mlflow: bool) -> ProbeResult:
    ids: dict[int, int] = {}
    stored = {
        name: [one.as_dict() for one in found.findings if one.category == name]
        for name in CATEGORIES
    }
    run.provenance[PROBE_FINDINGS] = redact_settings(stored)
    with ExitStack() as stack:
        publisher = stack.enter_context(Publisher(home)) if mlflow else None
        writer = stack.enter_context(RunWriter(run, home, publisher))
        attempts = iter(found.attempts)
        while batch := list(islice(attempts, _STORED_AT_ONCE)):
            ids |= zip(map(id, batch), writer.add([(None, one) for one in batch]), strict=True)
    lists = {
        name: tuple(one.with_ids(ids) for one in found.findings if one.category == name)
        for name in CATEGORIES
    }
    return ProbeResult(writer.run, **lists, tried=tuple(found.tried), notes=tuple(found.notes))
