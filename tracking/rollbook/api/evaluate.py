"""`evaluate`, `resume`, `replay`, `monitor` and `prompt`, and single unstored episodes."""

import logging
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from rollbook.errors import InputError, RollbookError, refuse_options
from rollbook.files.text import read_text
from rollbook.publish.publisher import nest
from rollbook.records.episode import Episode, Message, mask_secrets
from rollbook.records.run import REWARD_CODE, Run, checked_tags, new_run, now
from rollbook.redaction import secrets_in_environment
from rollbook.rollout.datasets.dataset import Dataset, DatasetOptions
from rollbook.rollout.environment import Mode
from rollbook.rollout.loading import EnvConfig, EnvLike, PolicyLike, ToolLike, load_env
from rollbook.rollout.loop import opening_messages, run_episode
from rollbook.rollout.policies.base import ToolSchema, flat_prompt
from rollbook.rollout.policies.function import FunctionPolicy
from rollbook.rollout.rewards.scorer import RewardsLike
from rollbook.rollout.settings import RolloutSettings
from rollbook.rollout.user_code import describe_failure
from rollbook.runs.rollouts import Evaluation, PolicyConfig, RunConfig
from rollbook.settings import Home, StrPath

if TYPE_CHECKING:
    from rollbook.runs.baseline import Baseline
    from rollbook.runs.results import RunResult

_DEFAULT_ENV, _DEFAULT_SEEDS = "stellarator", "0,1,2"
_MAX_PROBLEMS_SHOWN = 12

log = logging.getLogger("rollbook")


def evaluate(
    env: EnvLike = _DEFAULT_ENV,
    policy: PolicyLike | None = None,
    *,
    completion_command: str | None = None,
    dataset: Any = None,
    reward: RewardsLike | None = None,
    tools: ToolLike | Iterable[ToolLike] | None = None,
    env_args: Mapping[str, Any] | None = None,
    seeds: str | int | Iterable[int] = _DEFAULT_SEEDS,
    samples: int = 1,
    scenario: str | None = None,
    difficulty: str | None = None,
    mode: Mode | None = None,
    max_steps: int | None = None,
    max_turns: int | None = None,
    workers: int | None = None,
    timeout: float | None = None,
    temperature: float | None = None,
    top_p: float | None = None,
    max_tokens: int | None = None,
    sampling: Mapping[str, Any] | None = None,
    base_url: str | None = None,
    price: str | tuple[float, float] | None = None,
    label: str = "model",
    checkpoint_step: int | None = None,
    tags: Mapping[str, object] | None = None,
    against: "str | RunResult | None" = None,
    stop_early: bool = False,
    metric: str | None = None,
    margin: float | None = None,
    reward_range: str | tuple[float, float] | None = None,
    nested: bool = False,
    ray: str | None = None,
    output_dir: StrPath | None = None,
    home: StrPath | None = None,
    mlflow: bool = True,
    **dataset_options: Any,
) -> "RunResult":
    """Run a policy on a dataset or an environment's seeds, store the episodes and publish the run.

    `dataset` is as for `--dataset`, or rows: a list, a data frame or a `datasets.Dataset`. `reward`
    is a function or a name as for `--reward`, a list of them, or a dictionary by each term's name.
    A dataset also takes `prompt_column`, `prompt_template`, `id_column`, `answer_column`,
    `system`, `chat`, `limit`, `success`, and `weight` as a dictionary. The reward `"judge"` takes
    `judge`, `question`, `judge_base_url` and `judge_sampling`.

    `env` is a name as for `--env`, an `Environment` class or factory, or one instance, which limits
    the run to one worker. `policy` is a name as for `--policy`, or a function from the messages to
    the completion. The other arguments are the options of `rollbook evaluate`.

    With `against`, the result's `comparison` has the verdict on this run against that one.
    `nested` puts the run under the active MLflow run.
    """
    if (policy is None) == (completion_command is None):
        raise InputError("give the policy to evaluate: either --completion-command or --policy")
    run, place = new_run(label, "evaluate", checkpoint_step), Home.locate(home)
    run.tags, place = checked_tags(tags), nest(run, place) if nested and mlflow else place
    if dataset is not None:
        _refuse_with_dataset(env, seeds)
    is_served = str(dataset_options.get("judge")).startswith("openai:")
    if is_served and not dataset_options.get("judge_base_url"):
        dataset_options["judge_base_url"] = base_url
        base_url = base_url if str(policy).startswith("openai:") else None
    env = EnvConfig.from_options(
        env, env_args, tools, timeout, workers, dataset=dataset, reward=reward, **dataset_options
    )
    source = load_env(env)
    if not stop_early:
        refuse_options("--stop-early", margin=margin, reward_range=reward_range)
    baseline = _baseline(against, source.name, stop_early, metric, place)
    if baseline and seeds is _DEFAULT_SEEDS:
        seeds = baseline.seeds or seeds
    with source.open() as instance:
        settings = RolloutSettings.check(
            instance,
            source.dataset.dataset.seeds if source.dataset else seeds,
            samples=samples,
            scenario=scenario,
            difficulty=difficulty,
            mode=mode,
            max_steps=max_steps,
            max_turns=max_turns,
            workers=source.limit_workers(workers),
            timeout=timeout,
            temperature=temperature,
            top_p=top_p,
            max_tokens=max_tokens,
            sampling=sampling,
            base_url=base_url,
            price=price,
        )
        source.params()  # refuses a bad reward before a model is loaded
        run = run.model_copy(update=source.describe(instance, scenario))
        if versions := source.reward_versions():
            run.provenance[REWARD_CODE] = versions
        stopping = None
        if baseline and stop_early:
            rule = baseline.stopping_rule(margin, reward_range)
            stopping = baseline.early_stopping(rule, run, source, settings)
        config = PolicyConfig(policy, completion_command, ray)
        loaded = config.load(instance, settings, source)
        evaluation = Evaluation(source, loaded, settings, env, config, stopping)
    result = _start(run, evaluation, place, mlflow, output_dir)
    return baseline.compare(result, stopping) if baseline else result


def resume(
    run: "str | RunResult",
    policy: PolicyLike | None = None,
    *,
    completion_command: str | None = None,
    env: EnvLike | None = None,
    dataset: Any = None,
    reward: RewardsLike | None = None,
    tools: ToolLike | Iterable[ToolLike] | None = None,
    env_args: Mapping[str, Any] | None = None,
    judge: PolicyLike | None = None,
    judge_base_url: str | None = None,
    retry_errors: bool = False,
    allow_changes: bool = False,
    yes: bool = False,
    workers: int | None = None,
    timeout: float | None = None,
    base_url: str | None = None,
    ray: str | None = None,
    output_dir: StrPath | None = None,
    home: StrPath | None = None,
    mlflow: bool = True,
) -> "RunResult":
    """Run the episodes that a run lacks, and with `retry_errors` those that have no score.

    Pass the policy, environment, dataset, rewards, judge or tools again if they could not be saved
    with the run: a Python object, or a name with a masked key. They must be the same as before,
    unless `allow_changes` lets the policy or a reward differ. `yes` confirms that a command or a
    module which another user stored may be run.
    """
    from rollbook.runs.results import locate_runs
    from rollbook.runs.resuming import resume_run

    if policy is not None and completion_command is not None:
        raise InputError("give either --completion-command or --policy, as the run had")
    place, [reference] = locate_runs([run], home)
    config = RunConfig(place, mlflow, None if output_dir is None else Path(output_dir))
    again = PolicyConfig(policy, completion_command, ray)
    changes = {"workers": workers, "timeout": timeout, "base_url": base_url}
    tasks = {"env": env, "dataset": dataset, "reward": reward, "tools": tools, "env_args": env_args}
    tasks |= {"judge": judge, "judge_base_url": judge_base_url}
    flags = {"retry_errors": retry_errors, "allow_changes": allow_changes, "yes": yes}
    return resume_run(reference, tasks, again, config, changes, **flags)


def replay_plan(
    kind: Literal["replay", "monitor"],
    *,
    action_plan_file: Path | None,
    completion_file: Path | None,
    env: str,
    label: str | None,
    tags: Mapping[str, object] | None = None,
    output_dir: StrPath | None,
    home: StrPath | None,
    mlflow: bool,
    **options: Any,
) -> "RunResult":
    """Run the plan in a file: on one seed for `replay`, on several for `monitor`."""
    path = action_plan_file or completion_file
    if path is None:
        raise InputError("give the plan to run: --action-plan-file or --completion-file")
    text = read_text(path, "--action-plan-file" if action_plan_file else "--completion-file")
    source = load_env(env)
    with source.open() as instance:
        if "plan" not in instance.modes:
            raise InputError(f"--env {env} takes no plans: use 'rollbook evaluate'")
        settings = RolloutSettings.check(instance, mode="plan", **options)
        facts = source.describe(instance, settings.scenario)
        plan = instance.parse_plan(instance.strip_reasoning(text))
    problems = "; ".join(plan.problems[:_MAX_PROBLEMS_SHOWN])
    if len(plan.problems) > _MAX_PROBLEMS_SHOWN:
        problems += f"; and {len(plan.problems) - _MAX_PROBLEMS_SHOWN} more"
    if not plan.actions:
        raise InputError(f"{path} has no usable action: {problems}")
    if problems:
        log.warning("left out of the plan in %s: %s", path, problems)
    run = new_run(kind if label is None else label, kind).model_copy(update=facts)
    run.tags = checked_tags(tags)
    run.params = {"source": str(path), "actions": list(plan.actions)}
    evaluation = Evaluation(source, FunctionPolicy(lambda: text, f"file:{path}"), settings, env)
    return _start(run, evaluation, Home.locate(home), mlflow, output_dir, text)


def _baseline(
    against: "str | RunResult | None",
    env: str,
    stop_early: bool,
    metric: str | None,
    home: Home,
) -> "Baseline | None":
    if against is None:
        refuse_options("--against RUN", stop_early=stop_early or None, metric=metric)
        return None
    from rollbook.runs.baseline import Baseline  # slow to load

    return Baseline.load(against, env, metric, home)


def _refuse_with_dataset(env: EnvLike, seeds: object) -> None:
    if not (isinstance(env, str) and env == _DEFAULT_ENV):
        raise InputError("give either --env or --dataset")
    if not (isinstance(seeds, str) and seeds == _DEFAULT_SEEDS):
        raise InputError("a dataset has no --seeds: use --limit for fewer rows, or --samples")


def _start(
    run: Run,
    evaluation: Evaluation,
    home: Home,
    mlflow: bool,
    output_dir: StrPath | None,
    text: str | None = None,
) -> "RunResult":
    with closing(evaluation.policy):
        config = RunConfig.check(home, mlflow, output_dir)
        return evaluation.start(run, config, evaluation.resume_plan(config, text))


class _TemplatedPolicy(FunctionPolicy):
    def __init__(
        self, function: Callable[..., str], prompt_fn: Callable[[list[Message]], str]
    ) -> None:
        super().__init__(function, "generate_fn")
        self._prompt_fn = prompt_fn

    def format_prompt(self, messages: Sequence[Message], tools: Sequence[ToolSchema] = ()) -> str:
        return self._prompt_fn([dict(message) for message in messages])


def collect_episode(
    *,
    env: EnvLike,
    seed: int,
    generate_fn: Callable[[str, Any], str],
    prompt_fn: Callable[[list[Message]], str] = flat_prompt,
    config: Any = None,
    scenario: str | None = None,
    difficulty: str | None = None,
    max_steps: int | None = None,
    mode: Mode | None = None,
) -> Episode:
    """Run one episode and return it, without storing it.

    `prompt_fn(messages)` makes the prompt string, as a tokenizer's chat template does, and
    `generate_fn(prompt, config)` returns the completion. If either of them or the environment
    raises, the episode has the status `error` and keeps its steps so far.
    """
    policy = _TemplatedPolicy(lambda prompt: generate_fn(prompt, config), prompt_fn)
    with load_env(env).open() as instance:
        settings = RolloutSettings.check(
            instance, seed, scenario=scenario, difficulty=difficulty, max_steps=max_steps, mode=mode
        )
        episode = run_episode(instance, policy, next(settings.specs()))
    return mask_secrets(episode, secrets_in_environment())


def dataset_prompt(dataset: str, row: int, **options: Any) -> dict[str, Any]:
    """What the model would be sent for one row, counted from 0."""
    read = Dataset.read(dataset, DatasetOptions.from_options(options))
    problem = read.problem(row)
    messages = read.reward_input(problem).prompt
    return {"task": problem.task, "messages": messages, "prompt": flat_prompt(messages)}


def first_prompt(env: EnvLike, seed: int, **options: Any) -> dict[str, Any]:
    """What the model would be shown at the start of an episode: the file of `rollbook prompt`."""
    with load_env(env).open() as instance:
        settings = RolloutSettings.check(instance, seed, **options)
        try:
            observation = instance.reset(seed, settings.scenario, settings.difficulty).observation
            messages = opening_messages(instance, observation, settings.mode)
        except RollbookError:
            raise
        except Exception as error:
            reason = describe_failure(error)
            raise RollbookError(f"the environment could not be reset ({reason})") from error
        state = observation if isinstance(observation, dict) else {}
        return {
            "created_at_utc": now().isoformat(timespec="seconds"),
            "seed": seed,
            "messages": messages,
            "prompt": flat_prompt(messages),
            "target_spec": instance.goal,
            "budget_remaining": state.get("budget_remaining"),
            "diagnostics_text": messages[-1]["content"],
        }
