"""Harbor's jobs: a folder of trials, which gives a run for each agent, model and dataset."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from rollbook.errors import InputError
from rollbook.files.text import DamagedError
from rollbook.formats.conversations import ModelCall, episode_fields
from rollbook.formats.hashing import part_hash
from rollbook.formats.source import (
    SOURCE_PART,
    Draft,
    Parts,
    Preview,
    Progress,
    Source,
    file_within,
    is_claim_wrong,
    reading,
    whole_object,
    whole_objects,
)
from rollbook.formats.values import is_number, number, object_at, objects_at, timestamp
from rollbook.records.episode import TASK_CHECKSUM, TOTAL_USAGE, Episode
from rollbook.records.message import ASSISTANT, TOOL, USER, Message, ToolCall
from rollbook.records.run import IMPORTED, Run
from rollbook.text import plural

_RESULT, _CONFIG = "result.json", "config.json"
_TRAJECTORIES = ("agent/trajectory.json", "artifacts/trajectory.json")
_USAGE = {"input_tokens": "n_input_tokens", "output_tokens": "n_output_tokens", "cost": "cost_usd"}
# Under these faults of set-up, provider or verifier, Harbor 0.26 does not count a trial's reward.
_VOID = """
AddTestsDirError AgentAuthenticationError AgentSetupTimeoutError APIConnectionError
ApiConnectionClosedError ApiConnectionError ApiError APIError ApiInternalServerError
ApiOverloadedError ApiProviderResourceNotFoundError ApiRateLimitError ApiResponseStalledError
APIResponseValidationError ApiUsageLimitError AuthenticationError BadRequestError
BudgetExceededError CancelledError DownloadVerifierDirError DspyImportError
EnvironmentStartTimeoutError GKEExecStreamClosedError GKEPodNotFoundError HealthcheckError
InternalServerError MemoryLimitExceededError MissingExtraError ModelNotFoundError
NetworkConnectionError NotFoundError PermissionDeniedError RateLimitError RegradeError
RewardFileEmptyError RewardFileNotFoundError RuntimeRequestError SandboxBuildFailedError
SandboxLikelyOutOfMemoryError ServiceOperationsUnsupportedError ServiceUnavailableError
SSHAccessError Timeout UnknownApiError UnprocessableEntityError UnsupportedModelParametersError
UnsupportedParamsError VercelScopeError VerifierOutputParseError VerifierTimeoutError
""".split()  # noqa: SIM905
_ATIF_VERSIONS = {f"ATIF-v1.{minor}" for minor in range(9)}
_ATIF_USAGE = {
    "input_tokens": "prompt_tokens",
    "output_tokens": "completion_tokens",
    "cost": "cost_usd",
}


class _Trial(NamedTuple):
    file: Path
    """Its result.json, or its config.json if it was killed."""
    result: dict[str, Any]
    agent: str
    model: str | None
    dataset: str
    rewards: dict[str, float | None]
    """Empty unless they count."""

    @property
    def key(self) -> str:
        """As in the job's `stats.evals`."""
        return "__".join(filter(None, [self.agent, self.model, self.dataset]))


def detect(preview: Preview) -> bool:
    keys = preview.document.keys()
    is_result = {"trial_name", "task_name", "agent_info"} <= keys or {
        "n_total_trials",
        "stats",
    } <= keys
    return is_result and preview.name == _RESULT


def group(files: list[Path]) -> list[tuple[Path, list[Path]]]:
    return [(file.parent, claim(file.parent) or [file]) for file in files]


def claim(folder: Path) -> list[Path]:
    own = _trial_file(folder)
    trials = [own] if own else list(filter(None, map(_trial_file, sorted(folder.glob("*__*/")))))
    job = [] if own or not trials else list(filter(None, [file_within(folder, _RESULT)]))
    return [*job, *(path for file in trials for path in (file, *_trajectories(file.parent)))]


def parts(source: Source) -> Progress:
    files = [file for file in _trial_files(source) if file.name == _RESULT and _members(file)]
    has_ended = bool(_members(source.path / _RESULT).get("finished_at"))
    return Progress({file.parent.name: file for file in files}, has_ended)


def read(source: Source) -> Parts:
    job = _members(source.path / _RESULT)
    by_key = defaultdict(list)
    for file in (file for file in _trial_files(source) if source.wants(file.parent.name)):
        for trial in source.convert(whole_objects([file]), partial(_trial, file)):
            by_key[trial.key].append(trial)
    _join_killed(by_key)
    for key, trials in sorted(by_key.items()):
        trials.sort(key=lambda one: (str(one.result.get("started_at")), one.file.parent.name))
        stats = object_at(object_at(object_at(job, "stats"), "evals"), key)
        yield from _run(source, key, trials, stats if source.parts is None else {})
    found, planned = sum(map(len, by_key.values())), job.get("n_total_trials")
    if source.parts is None and isinstance(planned, int) and found < planned:
        source.warn(f"{source.path} has {found:,} of its {planned:,} trials: it is incomplete")


def _run(source: Source, key: str, trials: list[_Trial], stats: dict[str, Any]) -> Parts:
    first, name = trials[0], _reward_name(source, trials)
    agent = object_at(object_at(first.result, "config"), "agent")
    model = first.model or agent.get("model_name")
    run = Run(
        label="/".join(filter(None, [first.agent, model and model.rpartition("/")[2]])),
        kind=IMPORTED,
        env=first.dataset,
        policy=model,
        params={"agent": first.agent, "agent_kwargs": agent.get("kwargs") or {}},
    )
    means = [m.get(name, m.get("mean")) for m in objects_at(stats, "metrics")]
    draft = Draft(run, timestamp(_start(first)), key=key)
    draft.claims["mean_total_reward"] = claimed = next(iter(means), None)
    # Harbor's mean once counted a trial without a reward as 0, and now leaves it out.
    finished = [one for one in trials if one.file.name == _RESULT]
    over_all = sum(one.rewards.get(name) or 0 for one in finished) / max(len(finished), 1)
    zeroed = [one for one in finished if not one.rewards and claimed]
    if zeroed := [] if is_claim_wrong(claimed, over_all) else zeroed:
        source.warn(
            f"{source.path}: as in its mean, {plural(len(zeroed), 'trial')} with no reward count "
            "as 0"
        )
    if killed := [one.file.parent.name for one in trials if one.file.name == _CONFIG]:
        source.warn(
            f"{source.path}: {', '.join(killed[:5])} did not finish, and counts as an error"
        )
    yield draft
    for trial in trials:
        rewards: dict[str, float | None] = (
            {name: 0.0} if any(one is trial for one in zeroed) else trial.rewards
        )
        try:
            with reading(trial.file):
                episode = _episode(source, trial._replace(rewards=rewards), name)
        except DamagedError as error:
            source.damaged(error)
        else:
            yield episode


def _start(trial: _Trial) -> object:
    """A killed trial has no time but its trajectory's."""
    files = _trajectories(trial.file.parent)
    steps = (step for file in files for step in objects_at(_members(file), "steps"))
    return trial.result.get("started_at") or next(steps, {}).get("timestamp")


def _episode(source: Source, trial: _Trial, name: str) -> Episode:
    result, fields = trial.result, _conversation(source, trial.file.parent)
    fault, reward = object_at(result, "exception_info"), trial.rewards.get(name)
    error = fault and f"{fault.get('exception_type')}: {fault.get('exception_message')}"
    if trial.file.name == _CONFIG:
        error = "the trial did not finish: it has no result.json"
    metadata = fields.pop("metadata", {TOTAL_USAGE: {}})
    used = [
        object_at(one, "agent_result") for one in objects_at(result, "step_results") or [result]
    ]
    for ours, theirs in _USAGE.items():
        if all(is_number(one.get(theirs)) for one in used):
            metadata[TOTAL_USAGE][ours] = sum(one[theirs] for one in used)
    metadata[SOURCE_PART] = [trial.file.parent.name, part_hash(trial.file)]
    metadata |= {
        TASK_CHECKSUM: result.get("task_checksum"),
        "exception": fault.get("exception_type"),
    }
    return Episode(
        task=result["task_name"],
        # A reward can stand despite an exception, as when the agent ran out of time.
        status="error" if not trial.rewards else "truncated" if error else "ok",
        error=(error or "the verifier gave no reward") if not trial.rewards else None,
        total_reward=reward,
        success=None if reward is None else reward >= 1,
        outcomes={key: value for key, value in trial.rewards.items() if key != name},
        metadata={key: value for key, value in metadata.items() if value is not None},
        **fields,
    )


def _conversation(source: Source, folder: Path) -> dict[str, Any]:
    """Of all its steps, if the task has several."""
    fields: dict[str, Any] = {}
    for file in _trajectories(folder):
        try:
            with reading(file):
                _, own = _read_trajectory(file, source)
        except DamagedError as error:
            source.warn(f"{error}: its conversation is left out")
            continue
        if fields:
            own |= {"turns": fields["turns"] + own["turns"], "metadata": {TOTAL_USAGE: {}}}
        fields = own
    return fields


def _trial(file: Path, result: dict[str, Any]) -> _Trial:
    if file.name == _CONFIG:
        task = object_at(result, "task")
        name = task.get("name") or Path(task["path"]).name
        result = {"task_name": name, "source": task.get("source"), "config": result}
    agent, fault = object_at(result, "agent_info"), object_at(result, "exception_info")
    is_valid = object_at(fault, "policy_override").get("has_valid_reward")
    if is_valid is None:
        is_valid = fault.get("exception_type") not in _VOID
    rewards = object_at(object_at(result, "verifier_result"), "rewards") if is_valid else {}
    return _Trial(
        file,
        result,
        str(agent.get("name") or object_at(object_at(result, "config"), "agent").get("name")),
        object_at(agent, "model_info").get("name"),
        result.get("source") or "adhoc",
        {key: number(value, key) for key, value in rewards.items()},
    )


def _join_killed(by_key: dict[str, list[_Trial]]) -> None:
    """A killed trial has only its settings to say which run it belongs to."""

    def settings(trial: _Trial) -> object:
        return object_at(trial.result, "config").get("agent"), trial.dataset

    done = [own[0] for own in by_key.values() if own[0].file.name == _RESULT]
    for key, trials in list(by_key.items()):
        for trial in [one for one in trials if one.file.name == _CONFIG]:
            if same := next((one for one in done if settings(one) == settings(trial)), None):
                trials.remove(trial)
                by_key[same.key].append(trial)
        if not trials:
            del by_key[key]


def _reward_name(source: Source, trials: list[_Trial]) -> str:
    names = list(dict.fromkeys(name for trial in trials for name in trial.rewards))
    if (chosen := source.columns.get("reward")) and names and chosen not in names:
        raise InputError(f"--column reward: {source.path} has {', '.join(names)}, not {chosen!r}")
    if chosen or not names or "reward" in names:
        return chosen or "reward"
    source.warn(
        f"{source.path} has the rewards {', '.join(names)}, and {names[0]} is used: "
        "--column reward=NAME chooses another"
    )
    return names[0]


def _trial_files(source: Source) -> Iterator[Path]:
    return (file for file in source.files if file == _trial_file(file.parent))


def _trial_file(folder: Path) -> Path | None:
    config, result = file_within(folder, _CONFIG), file_within(folder, _RESULT)
    if any(file and "trial_name" in _members(file) for file in (config, result)):
        return result or config
    return None


def _trajectories(folder: Path) -> list[Path]:
    steps = [f"steps/{path.name}/" for path in sorted(folder.glob("steps/*/"))]
    found = (
        [file_within(folder, start + name) for name in _TRAJECTORIES] for start in ("", *steps)
    )
    return [file for own in found for file in list(filter(None, own))[:1]]


def _members(file: Path) -> dict[str, Any]:
    with suppress(InputError):
        return whole_object(file)
    return {}


def detect_atif(preview: Preview) -> bool:
    return str(preview.document.get("schema_version")).startswith("ATIF-")


def read_atif(source: Source) -> Parts:
    agent, fields = _read_trajectory(source.path, source)
    yield Draft(Run(label=source.name, kind=IMPORTED, policy=agent.get("model_name")))
    yield Episode(**fields, task=None if fields["turns"] else source.name)
    source.warn(f"{source.path} has no task id and no reward: import its Harbor job for those")


def _read_trajectory(path: Path, source: Source) -> tuple[dict[str, Any], dict[str, Any]]:
    """The agent, and the fields of an episode, with what any continuations add."""
    messages: list[Message] = []
    calls: list[ModelCall] = []
    for index, trajectory in enumerate(_with_continuations(path, source)):
        for step in objects_at(trajectory, "steps"):
            if index and step.get("is_copied_context"):
                continue
            message = _message(step)
            is_call = step.get("llm_call_count") != 0 and not step.get("is_copied_context")
            if message["role"] == ASSISTANT and is_call:
                used = object_at(step, "metrics")
                facts = {ours: used.get(theirs) for ours, theirs in _ATIF_USAGE.items()}
                calls.append(ModelCall(list(messages), message, facts))
            messages += [message, *_results(step, bool(message.get("tool_calls")))]
    # Many agents give metrics for a few steps only.
    totals = object_at(trajectory, "final_metrics")
    stated = {ours: totals.get(f"total_{theirs}") for ours, theirs in _ATIF_USAGE.items()}
    fields = episode_fields(calls, messages) | {"metadata": {TOTAL_USAGE: stated}}
    return object_at(trajectory, "agent"), fields


def _with_continuations(path: Path, source: Source) -> Iterator[dict[str, Any]]:
    folder, seen = path.parent, set()
    while True:
        seen.add(path.resolve())
        trajectory = whole_object(path)
        if (version := trajectory.get("schema_version")) not in _ATIF_VERSIONS:
            source.warn(
                f"{path} has the unknown version {version!r:.30}: it is read as ATIF-v1.8, and "
                "anything newer in it is left out"
            )
        yield trajectory
        if not (reference := trajectory.get("continued_trajectory_ref")):
            return
        if not (following := file_within(folder, reference)) or following.resolve() in seen:
            source.warn(
                f"{path} continues in {reference!r:.80}, which is not another file in its folder: "
                "the rest of the conversation is left out"
            )
            return
        path = following


def _message(step: dict[str, Any]) -> Message:
    role = step.get("source") or USER
    calls = [
        ToolCall(call.get("tool_call_id"), call.get("function_name"), call.get("arguments") or {})
        for call in objects_at(step, "tool_calls")
    ]
    extras = {
        "reasoning_content": step.get("reasoning_content"),
        "tool_calls": [call.as_dict() for call in calls],
    }
    message = {"role": ASSISTANT if role == "agent" else role, "content": step.get("message")}
    return message | {key: value for key, value in extras.items() if value}


def _results(step: dict[str, Any], has_calls: bool) -> Iterator[Message]:
    for result in objects_at(object_at(step, "observation"), "results"):
        if has_calls:
            answered = {"tool_call_id": result.get("source_call_id")}
            yield {"role": TOOL, "content": result.get("content")} | answered
        elif result.get("content"):  # such as a complaint that the reply could not be parsed
            yield {"role": USER, "content": result["content"]}
