"""An episode's text as HTML. Nothing in it can run or load, and styling changes none of its signs.

Only code fences and delimited formulas are typeset. Markdown is not, since it would turn `2**10`
into "210".
"""

import json
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from html import unescape
from typing import Any
from xml.etree.ElementTree import Element

from latex2mathml.converter import convert_to_element
from markupsafe import Markup, escape
from pygments.lexers import get_lexer_by_name
from pygments.token import STANDARD_TYPES
from pygments.util import ClassNotFound

from rollbook.records.values import as_text
from rollbook.text import printable

_LONGEST_TYPESET, _LONGEST_COLOURED, _DEEPEST = 100_000, 5_000, 8
_TYPESET = re.compile(
    r"(?P<opening>^[ \t]*(?P<fence>`{3,}+|~{3,}+)[ \t]*+(?P<language>[\w+#-]*+)[^`\n]*\n)"
    r"(?P<code>.*?)(?P<closing>^[ \t]*(?P=fence)[ \t]*$|\Z)"
    r"|`[^`\n]+`"  # inline code, in which nothing is a formula
    # After a letter, a slash or a quote, `\(` belongs to a regular expression.
    r"""|(?<![\w/\\'"$^|])(?:\$\$(?P<dollars>[^$]{1,2000})\$\$"""
    r"|\\\[(?P<block>.{1,2000}?)\\\]|\\\((?P<inline>.{1,500}?)\\\))",
    re.DOTALL | re.MULTILINE,
)
_COMMAND = re.compile(r"\\(?:begin|end)\{[a-zA-Z*]+\}|\\[a-zA-Z]+|\\.", re.DOTALL)
_WORDS_IN_FORMULA = re.compile(r"\\(?:text\w*|mathrm|operatorname)\s*\{[^{}]*\}")
# LaTeX would join words or numbers, raise only the 1 of 2^10, and drop the braces of a set.
_MISREAD = re.compile(r"[a-zA-Z]{3}|\d\s+\d|[\^_]\s*(?:\w\w|[-+(]|$)|(?:^|[^\\^_}\]\s])\s*\{")
_MATH_TAGS = re.compile(
    r"m(ath|row|i|n|o|text|space|frac|sqrt|root|sub|sup|subsup|under|over|underover"
    r"|table|tr|td|style|enclose)"
)
_MATH_ATTRIBUTES = re.compile(
    "display|mathvariant|stretchy|fence|form|accent|linethickness|columnalign|width"
)
_JSON_LITERAL = re.compile(r"|true|false|null|-?[\d.]+(?:[eE][-+]?\d+)?|\[\]|\{\}")


class _Literal(str):
    """A JSON value that is no string, exactly as it was written."""


class _Fields(list[tuple[str, Any]]):
    """A JSON object, whose names may repeat."""


@dataclass(frozen=True)
class TextStyle:
    """How a page shows text."""

    is_raw: bool = False
    search: re.Pattern[str] | None = None
    """What to highlight."""
    limit: int | None = None
    """A longer text loses its middle, and says so."""

    def plain(self, text: str) -> Markup:
        text, html, position = self._shortened(shown(text)), [], 0
        for match in self.search.finditer(text) if self.search else ():
            html.append(
                Markup("{}<mark>{}</mark>").format(text[position : match.start()], match[0])
            )
            position = match.end()
        return Markup().join([*html, text[position:]])

    def prose(self, text: str) -> Markup:
        """A text that has a match is not typeset, so that a formula cannot hide the match."""
        if self.is_raw or len(text) > (self.limit or _LONGEST_TYPESET) or self.finds(text):
            return self.plain(text)
        text, html, position = shown(text), [], 0
        for match in _TYPESET.finditer(text):
            html += [text[position : match.start()], _typeset(match)]
            position = match.end()
        return Markup().join([*html, text[position:]])

    def data(self, value: Any) -> Markup:
        """JSON as names beside their values, with each string's line breaks and letters."""
        text = as_text(value)
        parsed = None if self.is_raw or len(text) > 3 * (self.limit or len(text)) else _parse(text)
        if parsed is not None and self.search and not any(map(self.search.search, _leaves(parsed))):
            # A match may reach over several fields, and then needs a form that has it whole.
            for form in filter(self.search.search, searchable_forms(text)):
                return self._lay_out(form, is_top=True)
        return self._lay_out(text if parsed is None else parsed, is_top=True)

    def finds(self, value: Any) -> bool:
        search = self.search
        return search is not None and any(map(search.search, searchable_forms(as_text(value))))

    def _lay_out(self, value: Any, is_top: bool = False) -> Markup:
        if isinstance(value, _Fields):
            row = Markup("<dt>{}</dt><dd>{}</dd>")
            rows = (row.format(self.plain(name), self._lay_out(own)) for name, own in value)
            return Markup("<dl>{}</dl>").format(Markup().join(rows))
        if isinstance(value, _Literal):
            return Markup('<div class="code literal">{}</div>').format(self.plain(value))
        is_ambiguous = not is_top and _JSON_LITERAL.fullmatch(value)
        text = self.plain(f'"{value}"' if is_ambiguous else value)
        return Markup('<div class="code">{}</div>').format(text)

    def _shortened(self, text: str) -> str:
        if self.limit is None or len(text) <= self.limit:
            return text
        half = self.limit // 2
        return f"{text[:half]}\n[… {len(text) - 2 * half:,} characters left out …]\n{text[-half:]}"


def shown(text: str) -> str:
    """With control codes spelt out."""
    return printable(text.replace("\r\n", "\n"))


def search_pattern(text: str, match_case: bool) -> re.Pattern[str] | None:
    """Any white space matches any other, since a page wraps and indents its text."""
    pattern = r"\s+".join(map(re.escape, text.split()))
    return re.compile(pattern, 0 if match_case else re.IGNORECASE) if pattern else None


def searchable_forms(text: str) -> Iterator[str]:
    """The text and, if it is JSON, each way in which a reader may have seen it."""
    yield shown(text)
    if (parsed := _parse(text)) is not None:
        yield "\n".join(_leaves(parsed))
        with suppress(ValueError):  # as for an integer of thousands of digits
            yield shown(json.dumps(json.loads(text), ensure_ascii=False, indent=2))


def readable(text: str) -> str:
    """JSON as its names and values, and any other text as it is."""
    parsed = _parse(text)
    return text if parsed is None else "\n".join(_leaves(parsed))


def _parse(text: str) -> Any:
    """A JSON object or array as `_Fields` or a `_Literal`. None for any other text."""
    if not text.lstrip().startswith(("{", "[")):
        return None
    hooks: dict[str, Any] = dict.fromkeys(["parse_int", "parse_float", "parse_constant"], _Literal)
    try:
        return _as_fields(json.loads(text, object_pairs_hook=_Fields, **hooks), _DEEPEST)
    except (ValueError, RecursionError):
        return None


def _as_fields(value: Any, depth: int) -> Any:
    if depth < 0:
        raise ValueError("nested too deeply to lay out")
    if isinstance(value, _Fields):
        fields = _Fields((name, _as_fields(own, depth - 1)) for name, own in value)
        return fields or _Literal("{}")
    if isinstance(value, list):
        items = [_as_fields(own, depth - 1) for own in value]
        if all(isinstance(item, _Literal) for item in items):
            return _Literal(f"[{', '.join(items)}]")
        return _Fields((f"[{index}]", item) for index, item in enumerate(items))
    return value if isinstance(value, str) else _Literal(json.dumps(value))


def _leaves(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield shown(value)
        return
    for name, own in value:
        yield shown(name)
        yield from _leaves(own)


def _typeset(match: re.Match[str]) -> str:
    if match["opening"]:
        block = Markup('<span class="fence code"><i>{}</i>{}<i>{}</i></span>')
        code = _colour(match["code"], match["language"])
        return block.format(match["opening"], code, match["closing"])
    if (latex := match["dollars"] or match["block"] or match["inline"]) is None:
        return match[0]
    if math := _formula(latex, "inline" if match["inline"] else "block"):
        return Markup('<span class="formula" title="{}">{}</span>').format(match[0], math)
    return match[0]


def _colour(code: str, language: str) -> str:
    if not language or len(code) > _LONGEST_COLOURED:
        return code
    try:
        lexer = get_lexer_by_name(language, stripnl=False, ensurenl=False)
    except ClassNotFound:
        return code
    tokens = list(lexer.get_tokens(code))
    if "".join(text for _, text in tokens) != code:
        return code
    span = Markup('<span class="t{}">{}</span>')
    kinds = [(STANDARD_TYPES.get(kind, "")[:1], text) for kind, text in tokens]
    return Markup().join(span.format(k, text) if k in tuple("kscm") else text for k, text in kinds)


@lru_cache(maxsize=4096)
def _formula(latex: str, display: str) -> Markup | None:
    """MathML, or None if that would lose or change any of the formula's signs."""
    if _MISREAD.search(_COMMAND.sub(r"\\", _WORDS_IN_FORMULA.sub(r"\\", latex))):
        return None
    try:
        # The converter knows `aligned` only under its other name.
        math = convert_to_element(latex.replace("{aligned}", "{align*}"), display=display)
    except Exception:  # it has an error class for each mistake in LaTeX
        return None
    if not all(_MATH_TAGS.fullmatch(element.tag) for element in math.iter()):
        return None
    drawn = unescape("".join(math.itertext())).translate(str.maketrans("−∗′", "-*'"))  # noqa: RUF001
    layout = r"[\s{}^_&]" if r"\begin" in latex else r"[\s{}^_]"
    signs = re.sub(layout, "", _COMMAND.sub("", latex))
    if "\\" in drawn or not drawn or Counter(signs) - Counter(drawn):
        return None
    return _mathml(math)


def _mathml(element: Element) -> Markup:
    """With known attributes only, since LaTeX can ask for links and styles too."""
    kept = (
        Markup(' {}="{}"').format(name, value)
        for name, value in element.items()
        if _MATH_ATTRIBUTES.fullmatch(name)
    )
    inside = [escape(printable(unescape(element.text or ""))), *map(_mathml, element)]
    return Markup("<{0}{1}>{2}</{0}>").format(
        element.tag, Markup().join(kept), Markup().join(inside)
    )
