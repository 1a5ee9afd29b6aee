"""Going on with a run that was cut short."""

import json
import logging
import os
import re
from contextlib import chdir, closing, nullcontext
from pathlib import Path
from typing import Any

from rollbook.errors import InputError
from rollbook.publish.publisher import Publisher
from rollbook.records.run import CHECKPOINTS, TRAINING, Run
from rollbook.records.values import plain
from rollbook.redaction import MASK, redact, redact_settings
from rollbook.rollout.loading import EnvLike, PolicyLike, load_env
from rollbook.rollout.policies.base import Policy
from rollbook.rollout.settings import RolloutSettings
from rollbook.runs.config import Given, Players, Recipe
from rollbook.runs.finishing import write_file
from rollbook.runs.results import RunResult, locate_runs, summarize_run
from rollbook.runs.rollouts import play_run, usable_folder
from rollbook.settings import StrPath
from rollbook.store.database import Store
from rollbook.store.plans import filled_positions, read_plan
from rollbook.store.run_store import refuse_if_alive
from rollbook.store.runs import find_run, list_checkpoints
from rollbook.text import plural

log = logging.getLogger("rollbook")


def resume(
    run: str | RunResult,
    policy: PolicyLike | None = None,
    *,
    completion_command: str | None = None,
    env: EnvLike | None = None,
    retry_errors: bool = False,
    workers: int | None = None,
    timeout: float | None = None,
    ray: str | None = None,
    output_dir: StrPath | None = None,
    home: StrPath | None = None,
    mlflow: bool = True,
) -> RunResult:
    """Play the episodes that a run lacks, and with `retry_errors` those that errored.

    Give `policy`, `completion_command` or `env` again where the record cannot make it: a Python
    object, or a name with a masked key. It must be the same as before.
    """
    if policy is not None and completion_command is not None:
        raise InputError("give either --completion-command or --policy, as the run had")
    place, [reference] = locate_runs([run], home)
    Store(place).close()  # opening it to write would make one
    with Store(place, write=True) as store:
        stored, recipe = _find(store, reference)
        size = len(recipe.seeds()) * recipe.settings["samples"]
        missing = filled_positions(store, stored.run_id, size, errors=not retry_errors).count(0)
        output_dir = recipe.output_dir if output_dir is None else output_dir
        if stored.status == "finished" and not missing:
            log.info("Run %s has all its episodes: there is nothing to play.", stored.run_id)
            return _deliver(store, stored, usable_folder(output_dir), mlflow)
    given = _given(stored, recipe, Given(env or "", policy, completion_command, ray))
    players = _players(stored, recipe, given, {"workers": workers, "timeout": timeout})
    with closing(players.policy):
        _check_policy(stored, recipe, players.policy)
        folder = usable_folder(output_dir)
        to_play = f"{missing:,} of {plural(size, 'episode')}"
        log.info("Resuming run %s: %s to play with %s", stored.run_id, to_play, stored.policy)
        return play_run(
            stored, players, recipe, place, folder, mlflow, reopen=True, retry_errors=retry_errors
        )


def _find(store: Store, reference: str) -> tuple[Run, Recipe]:
    run = find_run(store, reference)
    if run.kind == CHECKPOINTS:
        children = list_checkpoints(store, run)
        names = [child.name for child in children if child.status != "finished"]
        raise InputError(
            f"{run.label} is a row of checkpoints: name one of them, as in "
            f"{(names or [f'{run.label}@STEP'])[-1]}"
        )
    if run.kind == TRAINING:
        raise InputError(
            f"run {run.run_id} is a training, which only its trainer can go on with: use the "
            "trainer's resume_from_checkpoint, or 'rollbook train --resume'"
        )
    plan = read_plan(store, run.run_id)
    if plan is None:
        raise InputError(
            f"run {run.run_id} has no plan to resume: its episodes were imported, or came from "
            "a loop or a training of your own. Run that again"
        )
    with store.reading() as connection:
        refuse_if_alive(connection, run)
    return run, Recipe.of_stored(run, plan)


def _deliver(store: Store, run: Run, folder: Path | None, mlflow: bool) -> RunResult:
    """A complete run may still lack its file, or its place in MLflow."""
    with Publisher(store.home) if mlflow else nullcontext() as publisher:
        summary = summarize_run(store, run)
        file = write_file(store, run, summary, folder)
        if publisher:
            from rollbook.publish.sync import sync_or_warn  # slow to load

            run = sync_or_warn(store, run, summary, publisher)
    return RunResult(run, summary, store.home, file)


def _given(run: Run, recipe: Recipe, again: Given) -> Given:
    """What was given again, and the rest from the record."""
    env, policy, command = again.env, again.policy, again.command
    if not env:
        env = _from_record(run, run.env, recipe.env_is_named, "--env")
    if run.kind != "evaluate":
        if policy is not None or command is not None:
            raise InputError(f"run {run.run_id} plays the plan that it stored: give no policy")
        text = recipe.text or json.dumps(run.params["actions"])
        return Given(env, lambda: text, None, again.ray)
    if policy is None and command is None:
        if "completion_command" in run.params:
            command = _from_record(run, run.policy, recipe.policy_is_named, "--completion-command")
        else:
            policy = _from_record(run, run.policy, recipe.policy_is_named, "--policy")
    elif command == run.policy:  # copied from the record, perhaps with its masks
        command = _from_record(run, run.policy, recipe.policy_is_named, "--completion-command")
    # Or a key that happens to be set would send the rest of the run to OpenAI.
    server = str(run.params.get("base_url", "")) if str(run.policy).startswith("openai:") else ""
    if server and "//api.openai.com" not in server and not os.environ.get("OPENAI_BASE_URL"):
        raise InputError(f"run {run.run_id} asked the server at {server}: set OPENAI_BASE_URL")
    return Given(env, policy, command, again.ray)


def _from_record(run: Run, name: str | None, is_named: bool, option: str) -> str:
    if is_named:
        return str(name)
    if MASK in str(name):
        raise InputError(
            f"the record of run {run.run_id} masks a secret in {name!r}: "
            f"give {option} again, with the secret"
        )
    raise InputError(
        f"run {run.run_id} was given {name} as a Python object: give it again, as in "
        f"rollbook.resume({run.run_id!r}, {option[2:]}=...) or {option} module:name"
    )


def _players(run: Run, recipe: Recipe, given: Given, changes: dict[str, Any]) -> Players:
    # Modules, models and a command's files were named from where the run began.
    directory = Path(recipe.directory or ".").resolve()
    directory = directory if directory.is_dir() else Path.cwd()
    with chdir(directory):
        source = load_env(given.env)
        if not _is_same_name(run.env, source.name):
            raise InputError(
                f"run {run.run_id} played {run.env}, not {redact(source.name)}: give that one"
            )
        with source.open() as instance:
            if str(instance.version) != run.env_version:
                raise InputError(
                    f"run {run.run_id} played version {run.env_version} of {run.env}, and this is "
                    f"version {instance.version}: go back to that one, or start a new run"
                )
            if recipe.env_fingerprint not in (None, source.fingerprint()):
                log.warning(
                    "the file of %s has changed since the run began: if its rules have, the run "
                    "now mixes old and new",
                    run.env,
                )
            options = recipe.settings | {k: v for k, v in changes.items() if v is not None}
            if source.is_single:
                options["workers"] = source.limit_workers(changes["workers"])
            settings = RolloutSettings.check(instance, **options)
            policy = given.load_policy(instance, settings, directory)
    return Players(source, policy, settings, given, directory)


def _check_policy(run: Run, recipe: Recipe, policy: Policy) -> None:
    if run.kind != "evaluate":
        return
    is_changed = recipe.fingerprint not in (None, policy.fingerprint())
    if not _is_same_name(run.policy, policy.name) or (is_changed and not recipe.policy_is_named):
        differs = "code or settings differ" if is_changed else f"name is {redact(policy.name)}"
        raise InputError(
            f"run {run.run_id} was played by {run.policy}, and this policy's {differs}: "
            "give the same one, or start a new run"
        )
    # Mending a function, or moving a server, is what leads to many a resume.
    if is_changed:
        log.warning("the code of %s has changed since the run began", run.policy)
    for name, value in redact_settings(plain(policy.params())).items():
        if name != "completion_command" and run.params.get(name, value) != value:
            log.warning("the policy's %s was %s, and is now %s", name, run.params[name], value)


def _is_same_name(recorded: str | None, name: str) -> bool:
    """A masked key may have been replaced, and a script may now be named as a module."""
    pattern = re.escape(str(recorded)).replace(re.escape(MASK), r"(?:\*\*\*|[\w.~+/=-]+)")
    pattern = re.sub("^__main__:", r"[\\w.]+:", pattern)
    return name == recorded or re.fullmatch(pattern, redact(name)) is not None
