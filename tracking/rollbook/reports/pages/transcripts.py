"""Reading episodes: one transcript, a group's rollouts side by side, and what a list quotes."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from rollbook.records.annotation import NOT_FOUND, deciding, quote_pattern, quotes_in
from rollbook.records.episode import Episode
from rollbook.records.message import USER, ChatMessage
from rollbook.records.values import as_text
from rollbook.reports.pages.markup import TextStyle, searchable_forms
from rollbook.reports.pages.request import PageRequest, whole_number
from rollbook.reports.transcript import Entry, ModelCall, TimelineStep, timeline
from rollbook.store.annotations import read_annotations
from rollbook.store.reader import find_episode
from rollbook.store.runs import run_of_episode
from rollbook.store.selection import Selection

MARK = "marked"
_ENTRIES_AT_ONCE, _CHARACTERS_AT_ONCE, _CHARACTERS_IN_REPORT = 100, 300_000, 20_000
_QUOTED, _BEFORE_MATCH = 160, 50
_QUESTION = re.compile(r"^\W*(?:task|task description|question|problem)\W*:\s*", re.I | re.M)


class Part(NamedTuple):
    """As much of an episode as one page shows."""

    start: int
    entries: list[Entry]


class Transcript(NamedTuple):
    episode_id: int
    episode: Episode
    parts: list[Part]
    """There is always at least one."""

    @classmethod
    def of(cls, request: PageRequest, episode_id: int, episode: Episode) -> "Transcript":
        limit, entries = request.site.text_limit, list(timeline(episode))
        if request.site.is_saved and limit is None:
            return cls(episode_id, episode, [Part(0, entries)])
        parts, size = [Part(0, [])], 0
        for index, entry in enumerate(entries):
            is_full = size > (_CHARACTERS_IN_REPORT if limit else _CHARACTERS_AT_ONCE)
            if is_full or len(parts[-1].entries) >= _ENTRIES_AT_ONCE:
                parts.append(Part(index, []))
                size = 0
            size += sum(min(len(text), limit or len(text)) for text in _entry_texts(entry))
            parts[-1].entries.append(entry)
        return cls(episode_id, episode, parts)


class Quotes(NamedTuple):
    """What a list shows of an episode."""

    question: str
    answer: str
    """The end of the last reply, or else the text around a search's first match."""


def transcript_page(request: PageRequest) -> str:
    store, episode_id = request.store, whole_number("the episode", request.subject)
    run = run_of_episode(store, episode_id)
    transcript = Transcript.of(request, episode_id, find_episode(store, run.run_id, episode_id))
    annotations = read_annotations(store, Selection.of_ids([episode_id])).get(episode_id, [])
    entries = [entry for part in transcript.parts for entry in part.entries]
    if not request.style.search:  # then what a judge quoted is highlighted
        judged = {one.name: one for one in annotations if one.source == "judge"}.values()
        quotes = (quote for one in judged for quote in quotes_in(one.explanation or ""))
        request.style = replace(request.style, search=quote_pattern(quotes))
    matches = [
        index
        for index, entry in enumerate(entries if request.style.search else ())
        if any(map(request.style.finds, _entry_texts(entry)))
    ]
    wanted = request.integer("turn", matches[0] if matches and not request.site.is_saved else 0)
    return request.render(
        "transcript.html",
        run=run,
        transcript=transcript,
        part=[part for part in transcript.parts if part.start <= wanted][-1],
        matches=set(matches),
        failures={
            index for index, (call, _) in enumerate(entries) if call and call.has_failed_call
        },
        outline=_outline,
        annotations=deciding(annotations),
        mark=MARK,
        not_found=NOT_FOUND,
    )


def _outline(call: ModelCall | None, move: TimelineStep | None) -> str:
    """A turn in a few words."""
    if call and (calls := [use.call for use in call.tool_uses if use.call]):
        arguments = (calls[0].parsed_arguments or {}).values()
        first = next((value for value in arguments if isinstance(value, str) and value.strip()), "")
        return f"{', '.join(dict.fromkeys(one.name or '' for one in calls))} {first}"
    if move and move.step.action_label:
        return move.action
    return _said(call.reply) if call and call.reply else move.action if move else "the end"


def find_match(episode: Episode, style: TextStyle, only_model: bool) -> str | None:
    """The text around the first match in anything that the episode's page shows."""
    for text in _model_texts(episode) if only_model else _all_texts(episode):
        for form in searchable_forms(text):
            if match := style.search and style.search.search(form):
                start = max(match.start() - _BEFORE_MATCH, 0)
                excerpt = " ".join(form[start : match.end() + _QUOTED].split())
                return f"…{excerpt}" if start else excerpt
    return None


def quote(request: PageRequest, episodes: Mapping[int, Episode]) -> dict[int, Quotes]:
    """A question begins after the instructions that all these tasks share."""
    prompts = {at: _first_prompt(episode) for at, episode in episodes.items()}
    of_tasks = {episode.task: prompts[at] for at, episode in episodes.items() if prompts[at]}
    shared = _shared_start(list(set(of_tasks.values())))
    quotes = {}
    for at, episode in episodes.items():
        question = prompts[at].removeprefix(shared).rstrip().removesuffix("\nassistant")
        if heading := _QUESTION.search(question):
            question = question[heading.end() :]
        only_model = request.get("in") == "model"
        match = request.style.search and find_match(episode, request.style, only_model)
        quotes[at] = Quotes(question, match or _final_answer(episode))
    return quotes


def _shared_start(prompts: Sequence[str]) -> str:
    """Whole lines or sentences, so that what is left of each prompt can be read."""
    start = os.path.commonprefix(prompts) if len(prompts) > 1 else ""  # noqa: RUF071
    return start[: max(start.rfind("\n"), start.rfind(". ")) + 1]


def _first_prompt(episode: Episode) -> str:
    """The user's last message before the first reply to any: earlier ones are examples."""
    asked = ""
    for entry in episode.entries():
        if entry.is_reply and asked:
            break
        if entry.message.role == USER:
            asked = entry.message.text
    return asked


def _final_answer(episode: Episode) -> str:
    replies = [entry.message for entry in episode.entries() if entry.is_reply]
    text = episode.error or next(filter(None, map(_said, reversed(replies))), "")
    text = " ".join(text[-4 * _QUOTED :].split())
    return text if len(text) <= _QUOTED else f"…{text[-_QUOTED:]}"


def _said(reply: ChatMessage) -> str:
    calls = (f"{call.name} {call.arguments_text}" for call in reply.tool_calls)
    return reply.text.strip() or " ".join(calls) or reply.reasoning or ""


def _all_texts(episode: Episode) -> Iterator[str]:
    for entry in timeline(episode):
        yield from _entry_texts(entry)
    for value in (episode.error, episode.truth, episode.metadata or None):
        if value is not None:
            yield as_text(value)


def _model_texts(episode: Episode) -> Iterator[str]:
    for call, _ in timeline(episode):
        if call and call.reply:
            yield from filter(None, call.written)
            for use in call.reply.tool_calls:
                yield from (use.name or "", use.arguments_text)


def _entry_texts(entry: Entry) -> Iterator[str]:
    call, move = entry
    if call:
        yield from filter(None, call.written)
        results = [use.result for use in call.tool_uses if use.result]
        for message in (*call.given, *results):
            yield from filter(None, [message.reasoning, message.text])
        given = [use for message in call.given for use in message.tool_calls]
        for use in (*given, *(use.call for use in call.tool_uses if use.call)):
            yield from (use.name or "", use.arguments_text)
    if move:
        yield from (move.action, as_text(move.step.info.get("note") or ""))
        if not call and move.step.observation is not None:
            yield as_text(move.step.observation)
