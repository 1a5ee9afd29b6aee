"""Which episodes to read, and the SQL that lists them."""

import json
import math
import operator
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import sqlalchemy as sa

from rollbook.errors import InputError
from rollbook.records.run import EVAL_SPLIT, TRAINING
from rollbook.records.values import escape
from rollbook.store import tables
from rollbook.store.encoding import AnyText

Condition = sa.ColumnElement[bool]
_FLAGS = {"true": 1.0, "false": 0.0}
_LARGEST_INTEGER = 2**63 - 1
# The turns' prompts are not searched, since they repeat the whole conversation.
_SEARCHED = (("turns", "completion"), ("turns", "reasoning"), ("messages", "content"))
# Besides the escapes that JSON requires, Go's library adds the second set, and PHP's the third.
_OPTIONAL_ESCAPES: list[dict[int, str]] = [
    {},
    {ord(sign): f"\\u{ord(sign):04x}" for sign in "<>&"},
    {ord("/"): "\\/"},
]


class EpisodeRow(NamedTuple):
    """An episode in a listing: the main columns of the `episodes` view."""

    episode_id: int
    run_id: str
    label: str
    task: str
    train_step: int | None
    status: str
    total_reward: float | None
    success: int | None
    score: float | None


@dataclass(frozen=True)
class Page:
    """A part of a listing. Missing values come last, and ties are in the order of their ids."""

    limit: int
    offset: int = 0
    order: str = "episode_id"
    """A field of `EpisodeRow`."""
    descending: bool = False

    def __post_init__(self) -> None:
        if self.order not in EpisodeRow._fields:
            choices = ", ".join(EpisodeRow._fields)
            raise InputError(f"cannot sort episodes by {self.order!r}: use one of {choices}")
        for name, value in (("limit", self.limit), ("offset", self.offset)):
            if not 0 <= value <= _LARGEST_INTEGER:
                raise InputError(f"the {name} is {value}: give a number from 0 to 2^63 - 1")


@dataclass(frozen=True)
class Selection:
    """The episodes that meet every condition. None sets no condition; an empty list matches none.

    As in the views, a superseded episode never matches, and an errored one has no success, outcome
    or term.
    """

    run_ids: Sequence[str] | None = None
    episode_ids: Sequence[int] | None = None
    train_steps: tuple[int, int] | None = None
    """The first and the last training step, inclusive."""
    without_trainer_eval: bool = False
    """Leave out the rollouts of a trainer's own evaluation, which it does not learn from."""
    tasks: Sequence[str] | None = None
    groups: Sequence[str] | None = None
    splits: Sequence[str] | None = None
    statuses: Sequence[str] | None = None
    success: bool | None = None
    outcomes: Mapping[str, float] = field(default_factory=dict)
    """The value that each of these outcomes must have: a finite number, True or False."""
    term: str | None = None
    """A reward term that was not zero at some point of the episode."""
    contains: str | None = None
    """Text in a message, in the model's reasoning or in a tool's arguments. Case matters."""
    tool: str | None = None
    """A tool that was called."""
    rewards: tuple[float | None, float | None] = (None, None)
    """The total reward is at least the first, and below the second."""
    max_reward: float | None = None
    annotation: tuple[str, float | str] | None = None
    """An annotation's name, and the value that it must have: a person's newest, or else the
    newest."""

    @classmethod
    def of_run(cls, run_id: str) -> Self:
        return cls([run_id])

    @classmethod
    def for_metrics(cls, run_id: str) -> Self:
        """The episodes that a run's metrics are computed from."""
        return cls([run_id], without_trainer_eval=True)

    @classmethod
    def of_ids(cls, episode_ids: Sequence[int]) -> Self:
        return cls(episode_ids=episode_ids)

    def sql(self, page: Page | None = None) -> str:
        """One printable line over the public views, which SQLite and PostgreSQL both accept."""
        query = self.listing(page, views_only=True)
        compiled = query.compile(compile_kwargs={"literal_binds": True})
        return re.sub(r" ?\n ?", " ", str(compiled))

    def listing(
        self, page: Page | None = None, views_only: bool = False
    ) -> sa.Select[*tuple[Any, ...]]:
        """The query for each episode's `EpisodeRow`."""
        columns = {
            name: _text(name) if kind is str else sa.column(name)
            for name, kind in EpisodeRow.__annotations__.items()
        }
        query = sa.select(*columns.values()).select_from(sa.table("episodes"))
        query = query.where(*self._conditions("episodes", views_only))
        if page:
            key = columns[page.order].desc() if page.descending else columns[page.order]
            # An id is never null, and leaving out NULLS LAST lets its index give the order.
            query = query.order_by(key if page.order == "episode_id" else key.nulls_last())
            query = query.limit(_integer(page.limit)).offset(_integer(page.offset))
        return query.order_by(columns["episode_id"])

    def condition(self) -> Condition:
        """The same choice of episodes, for a query on the private table of episodes."""
        return sa.and_(~tables.episodes.c.superseded, *self._conditions(tables.episodes.name))

    def _conditions(self, source: str, views_only: bool = False) -> Iterator[Condition]:
        """The conditions on `source`, the view or the table, which name these columns alike."""
        episode_id = sa.literal_column(f"{source}.episode_id", sa.BigInteger)

        def has_row(view: str, *conditions: Condition) -> Condition:
            is_its_own = sa.literal_column(f"{view}.episode_id") == episode_id
            return sa.exists().select_from(sa.table(view)).where(is_its_own, *conditions)

        for name, values in (
            ("run_id", self.run_ids),
            ("task", self.tasks),
            ("group_id", self.groups),
            ("split", self.splits),
            ("status", self.statuses),
        ):
            if values is not None:
                yield _text(name).in_(values) if len(values) else sa.false()
        if self.episode_ids is not None:
            ids = [int(number) for number in self.episode_ids]
            yield episode_id.in_(_integer(ids)) if ids else sa.false()
        if self.train_steps:
            first, last = map(_integer, self.train_steps)
            yield sa.column("train_step").between(first, last)
        if self.without_trainer_eval:
            trainings = sa.select(_text("run_id")).select_from(sa.table("runs"))
            is_training = _text("run_id").in_(trainings.where(_text("kind") == TRAINING))
            yield _text("split").is_(None) | (_text("split") != EVAL_SPLIT) | ~is_training
        if self.success is not None:
            yield _text("status") != "error"
            yield sa.cast(sa.column("success"), sa.Integer) == int(self.success)
        for name, value in self.outcomes.items():
            yield has_row("outcomes", _text("name") == name, sa.column("value") == float(value))
        if self.term is not None:
            yield has_row("reward_terms", _text("term") == self.term, sa.column("value") != 0)
        bounds = (*self.rewards, self.max_reward)
        for bound, holds in zip(bounds, (operator.ge, operator.lt, operator.le), strict=True):
            if bound is not None:
                yield (_text("status") != "error") & holds(sa.column("total_reward"), bound)
        if self.annotation:
            yield _has_annotation(episode_id, *self.annotation)
        if self.contains:
            forms = _as_in_json(self.contains)
            if not views_only:
                yield _may_contain(episode_id, forms)
            yield sa.or_(
                *(has_row(view, _has(_text(name), [self.contains])) for view, name in _SEARCHED),
                has_row("tool_calls", _has(_text("arguments"), forms)),
            )
        if self.tool is not None:
            yield has_row("tool_calls", _text("name") == self.tool)


def _as_in_json(text: str) -> list[str]:
    """The text itself, and each way in which servers escape it within a tool's arguments."""
    escaped, in_ascii = (json.dumps(text, ensure_ascii=one)[1:-1] for one in (False, True))
    forms = [one.translate(more) for one in (escaped, in_ascii) for more in _OPTIONAL_ESCAPES]
    return list(dict.fromkeys([text, *forms]))


def _has(text: sa.ColumnElement[str], any_of: Sequence[str]) -> Condition:
    # LIKE would ignore case on SQLite only, and the databases share no other substring search.
    return sa.or_(*(sa.func.replace(text, sa.literal(one, _Text), "") != text for one in any_of))


def _may_contain(episode_id: sa.ColumnElement[int], any_of: Sequence[str]) -> Condition:
    """Search an episode's whole text at once, which is far quicker than cutting out each message.

    A message that has no start is pieced together from a prompt's spans, so it may always match.
    """
    own, system, prompt = tables.details.alias(), tables.texts.alias(), tables.texts.alias()
    joined = own.outerjoin(system, system.c.hash == own.c.system_text)
    joined = joined.outerjoin(prompt, prompt.c.hash == own.c.prompt_text)
    shared = sa.func.coalesce(system.c.text, "") + sa.func.coalesce(prompt.c.text, "")
    is_pieced = sa.type_coerce(own.c.conversation, sa.Text).like('%",null,%')
    found = sa.select(_has(shared + own.c.transcript, any_of) | is_pieced).select_from(joined)
    return found.where(own.c.episode_id == episode_id).scalar_subquery()


def _has_annotation(episode_id: sa.ColumnElement[int], name: str, value: float | str) -> Condition:
    def annotations(alias: str) -> Any:
        texts = map(_text, ("name", "source", "text"))
        others: list[Any] = [sa.column(one) for one in ("episode_id", "value", "created_at")]
        return sa.table("annotations", *texts, *others).alias(alias)

    own, other = annotations("own"), annotations("other")
    has_value = (own.c.text if isinstance(value, str) else own.c.value) == value
    # flags are shown as yes or no
    if (flag := {"yes": 1, "no": 0}.get(str(value).lower())) is not None:
        has_value |= own.c.value == flag
    is_overruled = sa.exists().where(
        other.c.episode_id == own.c.episode_id,
        other.c.name == name,
        (other.c.source == "person") | (other.c.created_at > own.c.created_at),
    )
    return sa.exists().where(
        own.c.episode_id == episode_id,
        own.c.name == name,
        has_value,
        (own.c.source == "person") | ~is_overruled.correlate(own),
    )


def quoted(text: str) -> str:
    """Any text as a printable SQL expression."""
    stored = escape(text)
    if stored.isprintable():
        return "'" + stored.replace("'", "''") + "'"
    # Control characters must not reach a terminal, and both databases know only JSON's escapes.
    return f"(json({quoted(json.dumps([stored]))}) ->> 0)"


class _Text(AnyText):
    cache_ok = True

    def literal_processor(self, dialect: sa.Dialect) -> Callable[[Any], str]:
        return quoted


def _text(name: str) -> sa.ColumnClause[str]:
    return sa.column(name, _Text)


def _integer(value: int | list[int]) -> sa.BindParameter[Any]:
    """An integer literal, since the databases limit the number and size of bound parameters."""
    is_list = isinstance(value, list)
    return sa.bindparam(None, value, sa.BigInteger, expanding=is_list, literal_execute=True)


def named_value(given: str | None) -> tuple[str, float | str] | None:
    """Parse `NAME=VALUE`, in which a flag becomes 1 or 0. `NAME` alone means that it is true."""
    if not given:
        return None
    name, has_value, value = given.partition("=")
    with suppress(ValueError):
        if math.isfinite(number := float(_FLAGS.get(value.lower(), value) if has_value else 1)):
            return name, number
    return name, value


def step_range(given: Any, name: str) -> tuple[int, int] | None:
    """The first and the last step of `40`, `40-60` or a pair. `name` is for the error."""
    if given is None:
        return None
    text = "-".join(map(str, given)) if isinstance(given, tuple | list) else str(given)
    match = re.fullmatch(r"\s*([0-9]{1,18})\s*(?:-\s*([0-9]{1,18})\s*)?", text)
    if not match or (first := int(match[1])) > (last := int(match[2] or match[1])):
        raise InputError(f"{name} is {given!r:.60}: give a step or a range, such as 40 or 40-60")
    return first, last


def of_runs(run_ids: Iterable[str]) -> str:
    return f"run_id IN ({', '.join(map(quoted, run_ids))})"
