"""A dataset's rows as tasks, each with its prompt."""

import ast
import json
import logging
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

from pydantic import Field

from rollbook.errors import InputError
from rollbook.files.text import Placed
from rollbook.records.message import ASSISTANT, SYSTEM_ROLES, USER, Message, role_of
from rollbook.records.values import plain
from rollbook.rollout.datasets.rows import Rows, content_hash, read_rows, row_hash
from rollbook.rollout.rewards.inputs import RewardInput, Row, list_columns
from rollbook.rollout.settings import Options
from rollbook.text import plural

PROMPT_COLUMNS = ("prompt", "messages", "question", "problem", "input")
ID_COLUMNS = ("task_id", "id")
_KNOWN_COLUMNS = (*PROMPT_COLUMNS, *ID_COLUMNS, "answer", "solution")
_IMAGE_COLUMNS = ("image", "images")

_MAX_HELD_OUT, _HELD_OUT_SHARE = 100, 0.2


log = logging.getLogger("rollbook")


class DatasetOptions(Options):
    prompt_column: str | None = None
    id_column: str | None = None
    answer_column: str | None = None
    system: str | None = None
    chat: bool = False
    limit: int | None = Field(default=None, ge=1)


class Problem(NamedTuple):
    task: str
    prompt: str | list[Message]
    row: Row
    place: str
    """Where the row is, for messages."""


@dataclass(frozen=True)
class Dataset:
    name: str
    options: DatasetOptions
    """With the columns that were found."""
    columns: list[str]
    problems: list[Problem]
    """Each distinct row once. An episode's seed is its problem's index."""
    seeds: list[int]
    """For each row to evaluate, its problem."""
    content_hash: str
    """Of all its rows, in whatever order."""
    order_hash: str

    @classmethod
    def read(cls, given: Any, options: DatasetOptions) -> Self:
        source, rows, columns = _read(given, options.model_dump().values())
        options = _find_columns(source.name, columns, options)
        reader = _ProblemReader(options, source.are_text)
        seeds = [reader.add(place, row) for place, row in rows.values()]
        reader.warn(source.name)
        hashes = [reader.hashes[seed] for seed in seeds]
        return cls(
            source.name,
            options,
            list(columns),
            reader.problems,
            _sample(seeds, reader.problems, options.limit),
            content_hash("".join(sorted(hashes)).encode()),
            content_hash("".join(hashes).encode()),
        )

    def reward_input(self, problem: Problem) -> RewardInput:
        """What a reward function is given for this problem, without the model's replies."""
        options, prompt = self.options, problem.prompt
        text = prompt if isinstance(prompt, str) and not options.chat else None
        messages = [{"role": USER, "content": prompt}] if isinstance(prompt, str) else prompt
        system = [{"role": "system", "content": options.system}] if options.system else []
        row = dict.fromkeys(self.columns) | dict(problem.row)
        return RewardInput([*system, *messages], row, text, options.answer_column)


def read_problems(
    given: Any, options: DatasetOptions, usual: Mapping[str, Any]
) -> tuple[Rows, dict[int, Problem]]:
    """The rows as they are, and the problem at each position. `usual` has columns to prefer."""
    source, rows, columns = _read(given, [*options.model_dump().values(), *usual.values()])
    preferred = {k: v for k, v in usual.items() if v in list(columns) and not getattr(options, k)}
    options = _find_columns(source.name, columns, options.model_copy(update=preferred))
    reader = _ProblemReader(options, source.are_text)
    return source, {at: reader.problems[reader.add(*placed)] for at, placed in rows.items()}


def _read(given: Any, named: Iterable[Any]) -> tuple[Rows, dict[int, Placed], Row]:
    """The source, those of its rows that are not blank, and their columns."""
    source = read_rows(given, [*_KNOWN_COLUMNS, *(name for name in named if type(name) is str)])
    source = source._replace(items=list(source.items))
    rows = {
        at: (place, _with_usual_names(row))
        for at, (place, row) in enumerate(source.items)
        if _has_content(row)
    }
    if not rows:
        raise InputError(f"{source.name} has only blank rows: give at least one prompt")
    return source, rows, dict.fromkeys(name for _, row in rows.values() for name in row)


class _ProblemReader:
    def __init__(self, options: DatasetOptions, are_text: bool) -> None:
        self._options, self._are_text = options, are_text
        self._seeds: dict[str, int] = {}
        self._answered = self._with_system = self._with_images = 0
        self.problems: list[Problem] = []
        self.hashes: list[str] = []

    def add(self, place: str, row: Row) -> int:
        digest = _digest(row)
        task = self._task(place, row) or f"row-{digest}"
        seed = self._seeds.setdefault(task, len(self.problems))
        if seed == len(self.problems):
            self.problems.append(Problem(task, self._prompt(place, row), row, place))
            self.hashes.append(digest)
            self._with_images += any(_has_value(row.get(name)) for name in _IMAGE_COLUMNS)
        elif digest != self.hashes[seed]:
            raise InputError(
                f"{place} has the {self._options.id_column} {task!r:.60}, and so has a different "
                f"row ({self.problems[seed].place}): give each problem its own id, name another "
                "column with --id-column, or remove the column"
            )
        return seed

    def warn(self, name: str) -> None:
        warnings = {
            "end with an assistant's message, which is left out of the prompt": self._answered,
            "have a system message of their own, which --system replaces": self._with_system,
            "have images, which are not sent to the model": self._with_images,
        }
        for warning, count in warnings.items():
            if count:
                log.warning("%s: %s of its rows %s", name, f"{count:,}", warning)

    def _task(self, place: str, row: Row) -> str | None:
        if (column := self._options.id_column) is None:
            return None
        if not _has_value(row.get(column)):
            raise InputError(f"{place} has no {column}: give every row one, or remove the column")
        return row_task(row, column)

    def _prompt(self, place: str, row: Row) -> str | list[Message]:
        column = str(self._options.prompt_column)
        prompt = plain(row.get(column), _mark)
        if self._are_text and isinstance(prompt, str):
            prompt = _written_messages(prompt) or prompt
        if not _has_value(prompt):
            raise InputError(f"{place} has no {column}: fill it in, or remove the row")
        if isinstance(prompt, str | int | float):
            return str(prompt)
        if not _are_messages(prompt):
            raise InputError(
                f"{place}: the {column} is {prompt!r:.60}: give text, or a list of messages that "
                "each have a role and content"
            )
        # Parquet fills in the keys that only other messages have.
        messages = [{k: v for k, v in one.items() if v is not None} for one in prompt]
        if len(messages) > 1 and role_of(messages[-1]) == ASSISTANT:  # the answer, in SFT data
            self._answered += 1
            messages.pop()
        if self._options.system and role_of(messages[0]) in SYSTEM_ROLES:
            self._with_system += 1
            messages.pop(0)
        return messages


def row_task(row: Row, id_column: str | None) -> str:
    """The task id of a row, in an evaluation and in a training: its id, or else its hash."""
    if id_column is None or not _has_value(value := plain(row.get(id_column))):
        return f"row-{_digest(row)}"
    return str(int(value) if isinstance(value, float) and value.is_integer() else value).strip()


def _digest(row: Row) -> str:
    return row_hash({name.strip().lower(): value for name, value in row.items()})


def stored_columns(row: Row, prompt_column: str | None) -> dict[str, Any]:
    """What an episode's metadata keeps of its row."""
    return {name: plain(value, _mark) for name, value in row.items() if name != prompt_column}


def _find_columns(name: str, columns: Row, options: DatasetOptions) -> DatasetOptions:
    spelt = {column.lower(): column for column in columns} | {column: column for column in columns}
    found: dict[str, str | None] = {}
    usual = {"prompt_column": PROMPT_COLUMNS, "id_column": ID_COLUMNS, "answer_column": ()}
    for option, candidates in usual.items():
        if (given := getattr(options, option)) is None:
            found[option] = next((column for column in candidates if column in columns), None)
        elif column := spelt.get(given) or spelt.get(given.strip().lower()):
            found[option] = column
        else:
            raise InputError(
                f"{name} has no column {given!r}: --{option.replace('_', '-')} takes one of "
                f"{list_columns(columns)}"
            )
    if found["prompt_column"] is None:
        raise InputError(
            f"{name} has none of the usual columns for a prompt ({', '.join(PROMPT_COLUMNS)}): "
            f"name one of {list_columns(columns)} with --prompt-column"
        )
    return options.model_copy(update=found)


def _sample(seeds: list[int], problems: Sequence[Problem], limit: int | None) -> list[int]:
    """By a hash of each task's id, so that shuffling the file leaves the sample the same."""
    if limit is None:
        return seeds
    if limit > len(seeds):
        log.info("--limit is %s, and the dataset has only %s.", limit, plural(len(seeds), "row"))
    return sorted(sorted(seeds, key=lambda seed: content_hash(problems[seed].task))[:limit])


def _with_usual_names(row: Row) -> Row:
    """`Prompt ` is read as `prompt`, unless the row has both."""
    renamed = {}
    for key, value in row.items():
        name = str(key).strip()
        is_usual = name.lower() in _KNOWN_COLUMNS and name.lower() not in row
        renamed[name.lower() if is_usual else name] = value
    return renamed


def _written_messages(cell: str) -> list[Message] | None:
    """Messages in a CSV cell, as JSON or as pandas writes them."""
    for parse in (json.loads, ast.literal_eval) if cell.startswith("[{") else ():
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            if _are_messages(messages := parse(cell)):
                return list(messages)
    return None


def _are_messages(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(m, dict) and role_of(m) for m in value)


def _has_content(row: Row) -> bool:
    return any(map(_has_value, row.values()))


def _has_value(value: Any) -> bool:
    if isinstance(value, str):
        return bool(value.strip())
    return bool(value) if isinstance(value, list) else value is not None


def _mark(value: Any) -> str:
    """An image or bytes are named, and not stored. A Decimal is text."""
    is_large = isinstance(value, bytes) or hasattr(value, "convert")
    return f"<{type(value).__name__}>" if is_large else str(value)


class Split(NamedTuple):
    dataset: Dataset
    """With every problem, and the seeds of those to train on."""
    held_out: list[int]


def hold_out_sample(dataset: Dataset) -> Split:
    """A fifth of the prompts, up to 100, chosen by hash so that the rows' order does not matter."""
    prompts = {seed: _prompt_hash(dataset.problems[seed]) for seed in dataset.seeds}
    distinct = sorted(set(prompts.values()))
    chosen = set(distinct[: min(int(len(distinct) * _HELD_OUT_SHARE), _MAX_HELD_OUT)])
    if not chosen:
        raise InputError(
            f"{dataset.name} has {plural(len(distinct), 'prompt')}, too few to hold some out: "
            "give at least 5, or --eval-dataset"
        )
    held_out = [seed for seed, prompt in prompts.items() if prompt in chosen]
    log.info("Holding out %s of %s.", plural(len(held_out), "task"), dataset.name)
    trained = [seed for seed in dataset.seeds if prompts[seed] not in chosen]
    return Split(replace(dataset, seeds=trained), held_out)


def hold_out_dataset(training: Dataset, evaluation: Dataset) -> Split:
    """Both as one dataset. The prompts that they share are not trained on."""
    prompts = set(map(_prompt_hash, evaluation.problems))
    trained = [s for s in training.seeds if _prompt_hash(training.problems[s]) not in prompts]
    if not trained:
        raise InputError(
            f"every prompt of {training.name} is also in --eval-dataset: give other prompts, or "
            "leave it out to hold out a sample"
        )
    if shared := len(training.seeds) - len(trained):
        log.warning("not training on %s that --eval-dataset has too", plural(shared, "row"))
    # Each file may number its rows from 0. The held-out ids stay, to pair with other runs.
    taken = {problem.task for problem in evaluation.problems}
    problems = [
        problem._replace(task=f"train/{problem.task}") if problem.task in taken else problem
        for problem in training.problems
    ]
    both = replace(
        training,
        problems=problems + evaluation.problems,
        seeds=trained,
        content_hash=content_hash(training.content_hash + evaluation.content_hash),
    )
    return Split(both, list(range(len(problems), len(both.problems))))


def _prompt_hash(problem: Problem) -> str:
    return row_hash({"prompt": problem.prompt})
