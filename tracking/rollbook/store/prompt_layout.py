"""An episode's prompts as spans of one text, which is how its transcript begins."""

from collections import Counter
from collections.abc import Sequence
from itertools import pairwise

from rollbook.ranges import Span, merge_spans
from rollbook.records.episode import Turn, held_prompt
from rollbook.records.prompts import LazyPrompt, PromptLog
from rollbook.store.encoding import escape

Layout = tuple[str, list[list[Span] | None]]
"""The text, escaped, and the spans of each turn's prompt."""


def lay_out_prompts(turns: Sequence[Turn]) -> Layout:
    if layout := _as_prefixes(turns):
        return layout
    prompts = _of_one_text(turns)
    given = [prompt for prompt in prompts if prompt is not None]
    pieces = [given[-1].source.read()]
    length = len(pieces[0])
    endings: dict[str, Span] = {}
    # The last prompt's ending continues the text, so it goes first.
    for ending in dict.fromkeys([given[-1].ending, *(prompt.ending for prompt in given)]):
        pieces.append(ending)
        endings[ending] = length, (length := length + len(ending))
    spans = [None if p is None else merge_spans([*p.spans, endings[p.ending]]) for p in prompts]
    return _only_used("".join(pieces), spans)


def _as_prefixes(turns: Sequence[Turn]) -> Layout | None:
    """The usual case, done quickly: each prompt is a string that continues the one before."""
    text = ""
    spans: list[list[Span] | None] = []
    for prompt in map(held_prompt, turns):
        if prompt is None:
            spans.append(None)
        elif isinstance(prompt, str) and prompt.startswith(text):
            spans.append([(0, len(text := prompt))])
        else:
            return None
    return (text, spans) if len(escape(text)) == len(text) else None


def _of_one_text(turns: Sequence[Turn]) -> list[LazyPrompt | None]:
    held = [held_prompt(turn) for turn in turns]
    lazy = [prompt if isinstance(prompt, LazyPrompt) else None for prompt in held]
    sources = {prompt.source for prompt in lazy if prompt is not None}
    has_strings = any(isinstance(prompt, str) for prompt in held)
    if len(sources) == 1 and not has_strings and sources.pop().decode is None:
        return lazy
    log = PromptLog()
    return [
        None if prompt is None else log.add(str(prompt), turn.messages)
        for turn, prompt in zip(turns, held, strict=True)
    ]


def _only_used(text: str, prompts: list[list[Span] | None]) -> Layout:
    """Escaped, and without what no prompt has, such as the text of turns that were removed."""
    opened: Counter[int] = Counter()
    for spans in prompts:
        for start, stop in spans or ():
            opened[start] += 1
            opened[stop] -= 1
    pieces = []
    moved = dict.fromkeys(opened, 0)
    depth = 0
    for start, stop in pairwise(sorted(opened)):
        depth += opened[start]
        pieces.append(escape(text[start:stop]) if depth else "")
        moved[stop] = moved[start] + len(pieces[-1])
    return "".join(pieces), [
        spans and merge_spans((moved[start], moved[stop]) for start, stop in spans)
        for spans in prompts
    ]
