"""Continuing an evaluation that was cut short, with the same environment and policy."""

import inspect
import json
import logging
import os
import re
from collections.abc import Iterator
from contextlib import ExitStack, chdir, closing, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from rollbook.errors import InputError
from rollbook.formats.rollout_files import has_rollout_file
from rollbook.publish.publisher import Publisher
from rollbook.records.run import (
    CHECKPOINTS,
    MIXED_REWARDS,
    REWARD_CODE,
    TRAINING,
    RewardVersion,
    Run,
)
from rollbook.records.values import plain, replace_leaves
from rollbook.redaction import MASK, redact, redact_settings
from rollbook.rollout.fingerprint import code_hash, is_same
from rollbook.rollout.loading import EnvConfig, EnvSource, is_given, load_env
from rollbook.rollout.policies.base import Policy
from rollbook.rollout.settings import RolloutSettings
from rollbook.rollout.user_code import source_hash
from rollbook.runs.results import RunResult, named_run, summarize_run
from rollbook.runs.rollouts import Evaluation, PolicyConfig, ResumePlan, RunConfig
from rollbook.runs.writer import current_user, write_file
from rollbook.store.database import Store
from rollbook.store.run_store import filled_positions, read_plan, refuse_if_alive, unscored_ids
from rollbook.store.runs import list_checkpoints
from rollbook.text import plural

_ALLOWED = "allowed_changes"
_MODULE = re.compile(r"(?!(?:openai|hf|openenv):|gym:[^:]*$).*:", re.DOTALL)

log = logging.getLogger("rollbook")


class UnconfirmedError(InputError):
    """Resuming would run code that another user stored."""

    def __init__(self, warning: str) -> None:
        super().__init__(f"{warning}. If you trust that, give --yes")
        self.warning = warning


def resume_run(
    reference: str,
    env_options: dict[str, Any],
    policy: PolicyConfig,
    config: RunConfig,
    changes: dict[str, Any],
    *,
    retry_errors: bool,
    allow_changes: bool,
    yes: bool,
) -> RunResult:
    """`env_options` and `policy` are what the user gave again; `changes` are new settings."""
    with Store(config.home, write=True, create=False) as store:
        run, plan = _find(store, reference)
        size = plan.episode_count
        missing = filled_positions(store, run.run_id, size).count(0)
        unscored = len(unscored_ids(store, run.run_id))
        missing += unscored if retry_errors else 0
        config = RunConfig.check(config.home, config.mlflow, config.output_dir or plan.output_dir)
        if run.status == "finished" and not missing:
            advice = "there is nothing to resume"
            if unscored:
                advice = f"add --retry-errors to run the {unscored:,} without a score again"
            log.info("Run %s has all its episodes: %s.", run.run_id, advice)
            return _write_and_publish(store, run, config)
    env_options = _same_env_options(run, plan, env_options)
    is_given_again = policy.command is not None and MASK not in policy.command
    policy = _same_policy(run, plan, policy)
    changes = changes | {"base_url": _same_server(run, plan, changes["base_url"], config, yes)}
    if not yes:
        _refuse_others_code(run, plan, env_options, None if is_given_again else policy, config)
    directory = Path(plan.directory or ".").resolve()
    policy = replace(policy, directory=directory if directory.is_dir() else Path.cwd())
    with ExitStack() as stack:
        with chdir(str(policy.directory)):
            evaluation = _load(run, plan, env_options, policy, changes)
            stack.enter_context(closing(evaluation.policy))
            differences = list(_reward_changes(run, plan, evaluation.source))
            if differences:
                run.provenance[MIXED_REWARDS] = _mixed_rewards(run, evaluation.source)
            if run.kind == "evaluate":
                differences += _policy_changes(run, plan, evaluation.policy)
        if differences:
            run = _with_changes(run, differences, allow_changes)
        left = f"{missing:,} of {plural(size, 'episode')}"
        log.info("Resuming run %s: %s to run with %s", run.run_id, left, run.policy)
        return evaluation.run_missing(run, config, plan, reopen=True, retry_errors=retry_errors)


def _find(store: Store, reference: str) -> tuple[Run, ResumePlan]:
    run = named_run(store, reference)
    if run.kind == CHECKPOINTS:
        names = [child.name for child in list_checkpoints(store, run) if child.status != "finished"]
        raise InputError(
            f"{run.label} is a checkpoint series: name one checkpoint, as in "
            f"{(names or [f'{run.label}@STEP'])[-1]}"
        )
    if run.kind == TRAINING:
        raise InputError(
            f"run {run.run_id} is a training, which only its trainer can resume: use the "
            "trainer's resume_from_checkpoint, or 'rollbook train --resume'"
        )
    plan = read_plan(store, run.run_id)
    if plan is None:
        raise InputError(
            f"run {run.run_id} cannot be resumed, because its episodes were imported or logged "
            "by your own code: run that import or code again"
        )
    with store.reading() as connection:
        refuse_if_alive(connection, run)
    return run, ResumePlan.of_stored(run, plan)


def _refuse_others_code(
    run: Run,
    plan: ResumePlan,
    env_options: dict[str, Any],
    policy: PolicyConfig | None,
    config: RunConfig,
) -> None:
    """Refuse to run a command or a module that another user stored. Call it before importing
    any."""
    user = run.provenance.get("user")
    if _is_ours(run, config):
        return
    given = [env_options.get(name) for name in ("env", "dataset", "tools", "reward", "judge")]
    given.append(policy and policy.policy)
    names: list[Any] = []
    replace_leaves(given, names.append)
    code = [name for name in names if isinstance(name, str) and _MODULE.match(name)]
    if url := env_options.get("judge_base_url"):  # that server would get this user's API key
        code.append(f"the judge at {redact(url)}")
    if policy and policy.command:
        code.insert(0, policy.command)
    if code:
        raise UnconfirmedError(
            f"run {run.run_id} was stored by {user or 'an unknown user'}, and resuming it runs "
            f"{' and '.join(map(repr, code))} as you, in {plan.directory or 'this folder'}"
        )


def _with_changes(run: Run, differences: list[str], is_allowed: bool) -> Run:
    listed = "; ".join(differences)
    if not is_allowed:
        raise InputError(
            f"run {run.run_id} would mix old and new scores, because {listed}: go back to what it "
            "used, start a new run, or give --allow-changes"
        )
    log.warning("run %s now mixes old and new scores, because %s", run.run_id, listed)
    allowed = list(dict.fromkeys([*run.provenance.get(_ALLOWED, []), *differences]))
    return run.model_copy(update={"provenance": run.provenance | {_ALLOWED: allowed}})


def _edited_rewards(run: Run, source: EnvSource) -> dict[str, str]:
    """What has changed in each reward that is not as the run recorded it."""
    stored, now = run.provenance.get(REWARD_CODE, {}), source.reward_versions()
    changes = {n: now[n].change_from(RewardVersion(*stored[n])) for n in now if n in stored}
    return {name: change for name, change in changes.items() if change}


def _mixed_rewards(run: Run, source: EnvSource) -> list[str]:
    """The rewards that will have scored some episodes in one way and some in another."""
    stored = run.provenance.get(REWARD_CODE, {})
    changed = {*_edited_rewards(run, source), *(stored.keys() ^ source.rewards.keys())}
    if _param_change(run, source, "rewards"):
        changed |= source.rewards.keys()
    return sorted(changed.union(run.provenance.get(MIXED_REWARDS, ())))


def _write_and_publish(store: Store, run: Run, config: RunConfig) -> RunResult:
    """Write a complete run's JSON file and publish it, since either may still be missing."""
    with Publisher(store.home) if config.mlflow else nullcontext() as publisher:
        summary = summarize_run(store, run)
        file = None
        if has_rollout_file(run, config.output_dir):
            file = write_file(store, run, summary, config.output_dir)
        if publisher:
            from rollbook.publish.sync import sync_or_warn  # slow to load

            run = sync_or_warn(store, run, summary, publisher)
    return RunResult(run, summary, store.home, file)


def _same_env_options(run: Run, plan: ResumePlan, again: dict[str, Any]) -> dict[str, Any]:
    """The options that were given again, and the stored ones for the rest."""
    again = {name: value for name, value in again.items() if is_given(value)}
    allowed = plan.env_options.keys() | ([] if "dataset" in plan.env_options else ["env"])
    for name in sorted(again.keys() - allowed):
        raise InputError(f"run {run.run_id} was started without {_option(name)}: leave it out")
    options = plan.env_options | again
    for name, value in options.items():
        if value is None:
            raise InputError(
                f"run {run.run_id} could not store its {name}, which was a Python object or held a "
                f"secret: give it again, with {_option(name)} or "
                f"rollbook.resume({run.run_id!r}, {name}=...)"
            )
    if "dataset" not in options and "env" not in options:
        options["env"] = _stored_name(run, run.env, plan.env_is_named, "--env")
    return options


def _option(name: str) -> str:
    return "--env-arg" if name == "env_args" else f"--{name.replace('_', '-')}"


def _same_policy(run: Run, plan: ResumePlan, again: PolicyConfig) -> PolicyConfig:
    """The policy that was given again, or else the stored one."""
    has_policy = again.policy is not None or again.command is not None
    if run.kind != "evaluate":
        if has_policy:
            raise InputError(f"run {run.run_id} replays the plan that it stored: give no policy")
        text = plan.text or json.dumps(run.params["actions"])
        return replace(again, policy=lambda: text)
    # A command that was copied from the stored run may have masks in place of its secrets.
    if has_policy and again.command != run.policy:
        return again
    if "completion_command" in run.params:
        command = _stored_name(run, run.policy, plan.policy_is_named, "--completion-command")
        return replace(again, command=command)
    return replace(again, policy=_stored_name(run, run.policy, plan.policy_is_named, "--policy"))


def _same_server(
    run: Run, plan: ResumePlan, again: str | None, config: RunConfig, yes: bool
) -> str | None:
    """The `--base-url` to use. None leaves it to `OPENAI_BASE_URL`."""
    if again or not str(run.policy).startswith("openai:"):
        return again
    stored, server = plan.settings.get("base_url"), str(run.params.get("base_url", ""))
    # An address that another user stored would be sent this user's API key.
    if stored and MASK not in stored and (yes or _is_ours(run, config)):
        return str(stored)
    # Otherwise a key that happens to be set would send the rest of the run to OpenAI.
    if server and "//api.openai.com" not in server and not os.environ.get("OPENAI_BASE_URL"):
        raise InputError(
            f"run {run.run_id} used the server at {server}: give --base-url, or set OPENAI_BASE_URL"
        )
    return None


def _is_ours(run: Run, config: RunConfig) -> bool:
    user = run.provenance.get("user")
    return bool(user == current_user()) if user else not config.home.database_url


def _stored_name(run: Run, name: str | None, is_named: bool, option: str) -> str:
    if is_named:
        return str(name)
    if MASK in str(name):
        raise InputError(
            f"run {run.run_id} was stored with a secret masked in {name!r}: "
            f"give {option} again, with the secret"
        )
    raise InputError(
        f"run {run.run_id} was given {name} as a Python object: give it again, as in "
        f"rollbook.resume({run.run_id!r}, {option[2:]}=...) or {option} module:name"
    )


def _load(
    run: Run,
    plan: ResumePlan,
    env_options: dict[str, Any],
    policy: PolicyConfig,
    changes: dict[str, Any],
) -> Evaluation:
    options = plan.settings | {k: v for k, v in changes.items() if v is not None}
    options["base_url"] = changes["base_url"]
    if "dataset" in env_options:  # use the prompt column that the run began with
        env_options = {"prompt_column": run.params.get("prompt_column")} | env_options
    limits = {name: options.get(name) for name in ("timeout", "workers")}
    env = EnvConfig.from_options(**env_options, **limits)
    source = load_env(env)
    _check_env(run, plan, source)
    with source.open() as instance:
        if str(instance.version) != run.env_version:
            raise InputError(
                f"run {run.run_id} used version {run.env_version} of {run.env}, and this is "
                f"version {instance.version}: go back to that one, or start a new run"
            )
        if source.is_single:
            options["workers"] = source.limit_workers(changes["workers"])
        settings = RolloutSettings.check(instance, **options)
        return Evaluation(source, policy.load(instance, settings, source), settings, env, policy)


def _check_env(run: Run, plan: ResumePlan, source: EnvSource) -> None:
    if source.dataset and source.dataset.dataset.order_hash != plan.row_order:
        raise InputError(
            f"the dataset {source.name} has changed since run {run.run_id} began: restore its "
            "rows and their order, or start a new run"
        )
    if not (source.dataset or _is_same_name(run.env, source.name)):
        raise InputError(
            f"run {run.run_id} used {run.env}, not {redact(source.name)}: give that one"
        )
    for name in ("tools", "env_args"):
        if difference := _param_change(run, source, name):
            raise InputError(f"{difference}: give the same, or start a new run")


def _param_change(run: Run, source: EnvSource, name: str) -> str | None:
    params = redact_settings(plain(source.params()))
    # An object is recorded by its repr, with an address that changes.
    now, before = (
        re.sub(r" at 0x\w+", "", json.dumps(of.get(name), sort_keys=True))
        for of in (params, run.params)
    )
    is_changed = name in params and now != before
    return f"run {run.run_id} had the {name} {before}, not {now}" if is_changed else None


def _reward_changes(run: Run, plan: ResumePlan, source: EnvSource) -> Iterator[str]:
    if difference := _param_change(run, source, "rewards"):
        yield difference
        return
    stored, now = plan.code_hashes, source.code_hashes()
    if plan.env_fingerprint:
        stored = dict(zip(now, plan.env_fingerprint.split("-"), strict=False))
        now = {
            name: code_hash(code) and source_hash(inspect.unwrap(code) if source.dataset else code)
            for name, code in source.graders().items()
        }
    edited = [name for name in now if not is_same(stored.get(name), now[name])]
    for name in edited:
        yield f"the code of {name} has changed, or other code in its file or its imports"
    for name, change in () if edited else _edited_rewards(run, source).items():
        yield f"the reward {name} has changed, in {change}"


def _policy_changes(run: Run, plan: ResumePlan, policy: Policy) -> Iterator[str]:
    if not _is_same_name(run.policy, policy.name):
        yield f"its policy was {run.policy}, and this one's name is {redact(policy.name)}"
    elif not is_same(plan.fingerprint, policy.fingerprint()):
        is_model = policy.name.startswith(("hf:", "openai:"))
        what = "weights or settings" if is_model else "code or settings"
        yield f"the policy's {what} differ from those that {run.policy} had"
    for name, value in redact_settings(plain(policy.params())).items():
        if name != "completion_command" and run.params.get(name, value) != value:
            difference = f"the policy's {name} was {run.params[name]}, and is now {value}"
            if name == "device" or (name == "base_url" and _has_only_moved(run, plan, policy)):
                log.warning("%s", difference)
            else:
                yield difference


def _has_only_moved(run: Run, plan: ResumePlan, policy: Policy) -> bool:
    """Whether a new `base_url` serves the same model: both have a fingerprint, or the host is the
    same. Another host may serve other weights under the same name."""
    if plan.fingerprint and policy.fingerprint():
        return True
    before, now = (urlsplit(str(of["base_url"])).hostname for of in (run.params, policy.params()))
    return before == now


def _is_same_name(stored: str | None, name: str) -> bool:
    """Compare names, allowing for a masked key, and for a script now named as a module."""
    pattern = re.escape(str(stored)).replace(re.escape(MASK), r"(?:\*\*\*|[\w.~+/=-]+)")
    pattern = re.sub("^__main__:", r"[\\w.]+:", pattern)
    return name == stored or re.fullmatch(pattern, redact(name)) is not None
