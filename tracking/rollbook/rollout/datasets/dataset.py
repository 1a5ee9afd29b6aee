"""A dataset's rows as tasks, and the choice of those to train on and to hold out."""

import logging
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple, Self

from pydantic import Field

from rollbook.errors import InputError
from rollbook.files.text import Placed
from rollbook.records.message import ASSISTANT, SYSTEM_ROLES, USER, Message, role_of, text_of
from rollbook.records.values import plain
from rollbook.rollout.datasets.prompts import (
    Prompt,
    Row,
    Template,
    are_messages,
    encode_images,
    has_value,
    image_url_part,
    list_columns,
    prompt_images,
    read_cell,
    refuse_partial_prompt,
    refuse_unsent_media,
    row_images,
    with_images,
)
from rollbook.rollout.datasets.rows import Rows, content_hash, read_rows, row_hash
from rollbook.rollout.rewards.builtin import first_choice
from rollbook.rollout.rewards.inputs import RewardInput, right_answer
from rollbook.rollout.settings import Options
from rollbook.text import plural

PROMPT_COLUMNS = ("prompt", "messages", "question", "problem", "input")
ID_COLUMNS = ("task_id", "id")
_KNOWN_COLUMNS = (*PROMPT_COLUMNS, *ID_COLUMNS, "answer", "solution")
_MAX_HELD_OUT, _HELD_OUT_SHARE = 100, 0.2

log = logging.getLogger("rollbook")


class DatasetOptions(Options):
    prompt_column: str | None = None
    prompt_template: str | None = None
    id_column: str | None = None
    answer_column: str | None = None
    system: str | None = None
    chat: bool = False
    limit: int | None = Field(default=None, ge=1)


class Problem(NamedTuple):
    task: str
    prompt: Prompt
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
    first_choice: int | None
    """0 or 1, if its answers are positions among its choices."""

    @classmethod
    def read(cls, given: Any, options: DatasetOptions) -> Self:
        named = [options.prompt_column, options.id_column, options.answer_column]
        source, rows, columns = _read(given, named)
        is_guessed = options.prompt_column is None and options.prompt_template is None
        options = _find_columns(source.name, columns, options)
        cells = [row for _, row in rows.values()]
        if is_guessed:
            prompt = str(options.prompt_column)
            if prompt not in ("prompt", "messages"):
                others = [one for one in columns if one not in named]
                refuse_partial_prompt(source.name, cells, others, prompt)
            refuse_unsent_media(source.name, cells, prompt)
        reader = _ProblemReader(source, columns, options)
        seeds = [reader.add(place, row) for place, row in rows.values()]
        reader.finish()
        hashes = [reader.hashes[seed] for seed in seeds]
        return cls(
            source.name,
            options,
            list(columns),
            reader.problems,
            _sample(seeds, reader.problems, options.limit),
            content_hash("".join(sorted(hashes)).encode()),
            content_hash("".join(hashes).encode()),
            first_choice(cells, [_answer(row, options) for row in cells]),
        )

    def problem(self, seed: int) -> Problem:
        if not 0 <= seed < len(self.problems):
            last = len(self.problems) - 1
            raise InputError(f"{self.name} has no row {seed}: give one from 0 to {last:,}")
        return self.problems[seed]

    def first_image(self) -> Message | None:
        """The first image that would be sent, as a part of a message."""
        for seed in self.seeds:
            for image in prompt_images(self.problems[seed].prompt):
                return image_url_part({"image": image})
        return None

    @property
    def has_prefills(self) -> bool:
        prompts = (self.problems[seed].prompt for seed in self.seeds)
        return any(isinstance(one, list) and role_of(one[-1]) == ASSISTANT for one in prompts)

    def reward_input(self, problem: Problem) -> RewardInput:
        """What a reward function is given for this problem, without the model's replies."""
        options, prompt = self.options, problem.prompt
        text = prompt if isinstance(prompt, str) and not options.chat else None
        messages = [{"role": USER, "content": prompt}] if isinstance(prompt, str) else prompt
        system = [{"role": "system", "content": options.system}] if options.system else []
        row = dict.fromkeys(self.columns) | dict(problem.row)
        shown = [*system, *map(encode_images, messages)]
        return RewardInput(shown, row, text, options.answer_column, self.first_choice)


def read_problems(
    given: Any, options: DatasetOptions, usual: Mapping[str, Any]
) -> tuple[Rows, dict[int, Problem]]:
    """The rows as they are, and the problem at each position. `usual` has columns to prefer."""
    source, rows, columns = _read(given, [*options.model_dump().values(), *usual.values()])
    preferred = {k: v for k, v in usual.items() if v in list(columns) and not getattr(options, k)}
    if not options.prompt_column:
        preferred["prompt_template"] = usual.get("prompt_template")
    options = _find_columns(source.name, columns, options.model_copy(update=preferred))
    reader = _ProblemReader(source, columns, options)
    return source, {at: reader.problems[reader.add(*placed)] for at, placed in rows.items()}


def _read(given: Any, named: Iterable[Any]) -> tuple[Rows, dict[int, Placed], Row]:
    """The source, those of its rows that are not blank, and their columns."""
    source = read_rows(given, [*_KNOWN_COLUMNS, *(name for name in named if type(name) is str)])
    source = source._replace(items=list(source.items))
    rows = {
        at: (place, _with_usual_names(row))
        for at, (place, row) in enumerate(source.items)
        if any(map(has_value, row.values()))
    }
    if not rows:
        raise InputError(f"{source.name} has only blank rows: give at least one prompt")
    return source, rows, dict.fromkeys(name for _, row in rows.values() for name in row)


class _ProblemReader:
    def __init__(self, source: Rows, columns: Row, options: DatasetOptions) -> None:
        self._source, self._options = source, options
        template = options.prompt_template
        self._template = None if template is None else Template(template, columns)
        self._seeds: dict[str, int] = {}
        self._with_system = 0
        self._replies_have_answers: list[bool] = []
        self.problems: list[Problem] = []
        self.hashes: list[str] = []

    def add(self, place: str, row: Row) -> int:
        images = row_images(row, self._template)
        prompt = with_images(place, self._prompt(place, row), images, self._source.folder)
        files = [one for one in prompt_images(prompt) if isinstance(one, Path)]
        digest = _digest({**row, "image files": [content_hash(one.read_bytes()) for one in files]})
        task = self._task(place, row) or f"row-{digest}"
        seed = self._seeds.setdefault(task, len(self.problems))
        if seed == len(self.problems):
            self.problems.append(Problem(task, prompt, row, place))
            self.hashes.append(digest)
        elif digest != self.hashes[seed]:
            raise InputError(
                f"{place} has the {self._options.id_column} {task!r:.60}, and so has a different "
                f"row ({self.problems[seed].place}): give each problem its own id, name another "
                "column with --id-column, or remove the column"
            )
        return seed

    def finish(self) -> None:
        name, replies = self._source.name, self._replies_have_answers
        if replies and not any(replies):
            raise InputError(
                f"{name}: the {self._options.prompt_column} end with an assistant's message that "
                "never holds the answer. If the model is to continue it, name the column prompt; "
                "otherwise remove those messages"
            )
        if replies:
            log.info("The last reply of %s is left out of the prompt.", plural(len(replies), "row"))
        if self._with_system:
            count = f"{self._with_system:,}"
            log.warning("%s: --system replaces the system message of %s of its rows", name, count)

    def _task(self, place: str, row: Row) -> str | None:
        if (column := self._options.id_column) is None:
            return None
        if not has_value(row.get(column)):
            raise InputError(f"{place} has no {column}: give every row one, or remove the column")
        return row_task(row, column)

    def _prompt(self, place: str, row: Row) -> Prompt:
        if self._template:
            return self._template.fill(place, row, self._source.are_text)
        column = str(self._options.prompt_column)
        prompt = plain(row.get(column), lambda unknown: unknown)
        if self._source.are_text and are_messages(parsed := read_cell(prompt)):
            prompt = parsed or prompt
        if not has_value(prompt):
            raise InputError(f"{place} has no {column}: fill it in, or remove the row")
        if isinstance(prompt, str | int | float):
            return str(prompt)
        if not are_messages(prompt):
            raise InputError(
                f"{place}: the {column} is {prompt!r:.60}: give text, or a list of messages that "
                "each have a role and content"
            )
        messages = list(map(_without_filler, prompt))
        # As in TRL, a `prompt` may end with a prefill, and a whole conversation with its answer.
        if len(messages) > 1 and role_of(messages[-1]) == ASSISTANT and column != "prompt":
            reply, answer = text_of(messages.pop().get("content")), _answer(row, self._options)
            is_short = isinstance(answer, str | int) and len(str(answer)) < len(reply)
            self._replies_have_answers.append(not is_short or str(answer).strip() in reply)
        if self._options.system and role_of(messages[0]) in SYSTEM_ROLES:
            self._with_system += 1
            messages.pop(0)
        return messages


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


def row_task(row: Row, id_column: str | None) -> str:
    """The task id of a row, in an evaluation and in a training: its id, or else its hash."""
    if id_column is None or not has_value(value := plain(row.get(id_column))):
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
    if options.prompt_template is not None:
        if options.prompt_column is not None:
            raise InputError("give either --prompt-column or --prompt-template")
        del usual["prompt_column"]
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
    if found.get("prompt_column", "") is None:
        raise InputError(
            f"{name} has none of the usual columns for a prompt ({', '.join(PROMPT_COLUMNS)}): "
            f"name one of {list_columns(columns)} with --prompt-column, or several with "
            "--prompt-template"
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


def _without_filler(message: Message) -> Message:
    """Parquet fills in None for the keys that only other messages and parts have."""
    kept = {key: value for key, value in message.items() if value is not None}
    if isinstance(parts := kept.get("content"), list):
        kept["content"] = [_without_filler(one) if isinstance(one, dict) else one for one in parts]
    return kept


def _answer(row: Row, options: DatasetOptions) -> Any:
    return right_answer(RewardInput([], row, answer_column=options.answer_column)).get("answer")


def _mark(value: Any) -> str:
    """An image or bytes are named, and not stored. A Decimal is text."""
    is_large = isinstance(value, bytes) or hasattr(value, "convert")
    return f"<{type(value).__name__}>" if is_large else str(value)
