"""Harbor's jobs, and trajectories in its Agent Trajectory Interchange Format (ATIF).

A job is a folder of trials, and gives a run for each agent, model and dataset.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from rollbook.errors import InputError
from rollbook.files.text import DamagedError
from rollbook.formats.conversations import ModelCall, episode_fields
from rollbook.formats.source import (
    SOURCE_PART,
    Preview,
    Progress,
    RunHeader,
    RunsAndEpisodes,
    Source,
    file_within,
    reading,
    whole_object,
    whole_objects,
)
from rollbook.formats.values import (
    abridged,
    is_number,
    number,
    object_at,
    objects_at,
    only,
    timestamp,
    without,
)
from rollbook.records.episode import TASK_CHECKSUM, TOTAL_USAGE, Episode
from rollbook.records.message import ASSISTANT, TOOL, USER, Message, ToolCall
from rollbook.records.run import IMPORTED, Run
from rollbook.redaction import redact

_RESULT, _CONFIG = "result.json", "config.json"
_TRAJECTORIES = ("agent/trajectory.json", "artifacts/trajectory.json")
_USAGE = {"input_tokens": "n_input_tokens", "output_tokens": "n_output_tokens", "cost": "cost_usd"}
_KEPT = ("trial_name", "started_at", "finished_at", "agent_execution", "verifier")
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
    """The verifier's rewards. There are none if Harbor does not count them."""

    @property
    def key(self) -> str:
        """The key of its run in the job's `stats.evals`."""
        return "__".join(filter(None, [self.agent, self.model, self.dataset]))


def detect(preview: Preview) -> bool:
    keys = preview.document.keys()
    is_trial, is_job = {"trial_name", "task_name", "agent_info"}, {"n_total_trials", "stats"}
    return (is_trial <= keys or is_job <= keys) and preview.name == _RESULT


def group(files: list[Path]) -> list[tuple[Path, list[Path]]]:
    return [(file.parent, claim(file.parent) or [file]) for file in files]


def claim(folder: Path) -> list[Path]:
    """The files of a job's or a trial's folder. Any other folder has none."""
    own = _trial_file(folder)
    trials = [own] if own else list(filter(None, map(_trial_file, sorted(folder.glob("*__*/")))))
    job = [] if own or not trials else list(filter(None, [file_within(folder, _RESULT)]))
    return [*job, *(path for file in trials for path in (file, *_trajectories(file.parent)))]


def parts(source: Source) -> Progress:
    files = [file for file in _trial_files(source) if file.name == _RESULT and _members(file)]
    has_ended = bool(_members(source.path / _RESULT).get("finished_at"))
    return Progress({file.parent.name: file for file in files}, has_ended)


def read(source: Source) -> RunsAndEpisodes:
    job = _members(source.path / _RESULT)
    by_key = defaultdict(list)
    for file in _wanted_trial_files(source):
        for trial in source.convert(whole_objects([file]), partial(_trial, file)):
            by_key[trial.key].append(trial)
    _join_killed(by_key)
    for key, trials in sorted(by_key.items()):
        trials.sort(key=lambda one: (str(one.result.get("started_at")), one.file.parent.name))
        stats = object_at(object_at(object_at(job, "stats"), "evals"), key)
        yield from _run(source, key, trials, {} if source.only_part else stats)
    found, planned = sum(map(len, by_key.values())), job.get("n_total_trials")
    if not source.only_part and isinstance(planned, int) and found < planned:
        source.warn(f"{source.path} has {found:,} of its {planned:,} trials: it is incomplete")


def _run(source: Source, key: str, trials: list[_Trial], stats: dict[str, Any]) -> RunsAndEpisodes:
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
    if version := object_at(first.result, "agent_info").get("version"):
        run.params["agent_version"] = version
    means = [m.get(name, m.get("mean")) for m in objects_at(stats, "metrics")]
    header = RunHeader(run, timestamp(_start(first)), key=key)
    header.reported_metrics["mean_total_reward"] = next(iter(means), None)
    if killed := [one.file.parent.name for one in trials if one.file.name == _CONFIG]:
        source.warn(f"{source.path}: {abridged(killed, 5)} did not finish, and counts as an error")
    yield header
    for trial in trials:
        try:
            with reading(trial.file):
                episode = _episode(source, trial, name)
        except DamagedError as error:
            source.damaged(error)
        else:
            yield episode


def _start(trial: _Trial) -> object:
    """When a trial started. A killed one has only its trajectory's first timestamp."""
    files = _trajectories(trial.file.parent)
    steps = (step for file in files for step in objects_at(_members(file), "steps"))
    return trial.result.get("started_at") or next(steps, {}).get("timestamp")


def _episode(source: Source, trial: _Trial, name: str) -> Episode:
    result, steps = trial.result, objects_at(trial.result, "step_results")
    faults, reward = _exceptions(result), trial.rewards.get(name)
    fault = next((one for one in faults if not _keeps_reward(one)), faults[0] if faults else {})
    error = fault and f"{fault.get('exception_type')}: {fault.get('exception_message')}"
    if trial.file.name == _CONFIG:
        error = "the trial did not finish: it has no result.json"
    trajectory = _Trajectory()
    for file in _trajectories(trial.file.parent, [step.get("step_name") for step in steps]):
        try:
            with reading(file):
                trajectory.read(file, source)
        except DamagedError as damage:
            source.warn(f"{damage}: its conversation is left out")
    fields = trajectory.fields()
    metadata = fields.pop("metadata") | only(result, _KEPT)
    used = [object_at(one, "agent_result") for one in (result, *steps) if one.get("agent_result")]
    for ours, theirs in _USAGE.items():
        if counts := [one[theirs] for one in used if is_number(one.get(theirs))]:
            metadata[TOTAL_USAGE][ours] = sum(counts)
    metadata |= {
        SOURCE_PART: [trial.file.parent.name, source.hash_part(trial.file)],
        TASK_CHECKSUM: result.get("task_checksum"),
        "exception": fault.get("exception_type"),
        "exception_message": redact(str(fault.get("exception_message") or "")) or None,
        "agent_result": without(object_at(result, "agent_result"), ["rollout_details"]) or None,
        "step_results": [only(step, ("step_name", "verifier_result")) for step in steps] or None,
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


def _exceptions(result: dict[str, Any]) -> list[dict[str, Any]]:
    """A trial's own exception, and those of its steps, where a multi-step trial records them."""
    holders = [result, *objects_at(result, "step_results")]
    return [object_at(one, "exception_info") for one in holders if one.get("exception_info")]


def _keeps_reward(exception: dict[str, Any]) -> bool:
    for key in ("policy", "policy_override"):
        if (is_valid := object_at(exception, key).get("has_valid_reward")) is not None:
            return bool(is_valid)
    return exception.get("exception_type") not in _VOID


def _trial(file: Path, result: dict[str, Any]) -> _Trial:
    if file.name == _CONFIG:
        task = object_at(result, "task")
        name = task.get("name") or Path(task["path"]).name
        result = {"task_name": name, "source": task.get("source"), "config": result}
    agent = object_at(result, "agent_info")
    is_valid = result.get("reward_valid", all(map(_keeps_reward, _exceptions(result))))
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
    """Move each killed trial, which names no model, to the run that has its settings."""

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
    if len(names) > 1:
        raise InputError(
            f"{source.path} has the rewards {', '.join(names)}, and none is called 'reward': "
            "choose one with --column reward=NAME"
        )
    return names[0]


def _trial_files(source: Source) -> Iterator[Path]:
    return (file for file in source.files if file == _trial_file(file.parent))


def _wanted_trial_files(source: Source) -> Iterator[Path]:
    """A watched job is read one trial at a time, so that must not look at the other trials."""
    if not source.only_part:
        yield from _trial_files(source)
    elif file := _trial_file(source.path / source.only_part) or _trial_file(source.path):
        yield file


def _trial_file(folder: Path) -> Path | None:
    config, result = file_within(folder, _CONFIG), file_within(folder, _RESULT)
    if any(file and "trial_name" in _members(file) for file in (config, result)):
        return result or config
    return None


def _trajectories(folder: Path, step_order: Sequence[Any] = ()) -> list[Path]:
    """A trial's trajectory, and then that of each step: in the given order, or else by name."""
    names = sorted(path.name for path in folder.glob("steps/*/"))
    ordered = [name for name in step_order if name in names]
    prefixes = ["", *(f"steps/{name}/" for name in dict.fromkeys([*ordered, *names]))]
    found = []
    for prefix in prefixes:
        files = [file for name in _TRAJECTORIES if (file := file_within(folder, prefix + name))]
        found += files[:1]
    return found


def _members(file: Path) -> dict[str, Any]:
    with suppress(InputError):
        return whole_object(file)
    return {}


def detect_atif(preview: Preview) -> bool:
    return str(preview.document.get("schema_version")).startswith("ATIF-")


def read_atif(source: Source) -> RunsAndEpisodes:
    trajectory = _Trajectory()
    trajectory.read(source.path, source)
    yield RunHeader(
        Run(label=source.name, kind=IMPORTED, policy=trajectory.agent.get("model_name"))
    )
    yield Episode(**trajectory.fields(), task=None if trajectory.calls else source.name)
    source.warn(f"{source.path} has no task id and no reward: import its Harbor job for those")


class _Trajectory:
    """The model calls and messages of one or more ATIF files."""

    def __init__(self) -> None:
        self.agent: dict[str, Any] = {}
        self.calls: list[ModelCall] = []
        self._messages: list[Message] = []
        self._totals: list[dict[str, Any]] = []

    def read(self, path: Path, source: Source) -> None:
        """Add a file, with its continuations, as a conversation of its own."""
        messages: list[Message] = []
        calls = []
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
        self.agent = object_at(trajectory, "agent")
        self._totals.append(object_at(trajectory, "final_metrics"))
        self.calls += calls
        self._messages += messages

    def fields(self) -> dict[str, Any]:
        usage = {}
        for ours, theirs in _ATIF_USAGE.items():  # many agents give metrics for a few steps only
            stated = [totals.get(f"total_{theirs}") for totals in self._totals]
            usage[ours] = (
                sum(filter(None, stated)) if stated and all(map(is_number, stated)) else None
            )
        metadata = {TOTAL_USAGE: usage} | only(self.agent, ["tool_definitions"])
        return episode_fields(self.calls, self._messages) | {"metadata": metadata}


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
