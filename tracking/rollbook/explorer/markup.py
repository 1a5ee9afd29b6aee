"""A model's text as HTML. Markdown, code and LaTeX are rendered; nothing in it can run or load."""

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from html import unescape
from typing import Any
from xml.etree.ElementTree import Element

from latex2mathml.converter import convert_to_element
from markdown_it import MarkdownIt
from markdown_it.rules_inline import StateInline
from markdown_it.token import Token
from markupsafe import Markup, escape
from pygments import highlight
from pygments.formatters import HtmlFormatter
from pygments.lexers import get_lexer_by_name
from pygments.util import ClassNotFound

from rollbook.text import number, printable

_LONGEST_RENDERED, _LONGEST_COLOURED = 100_000, 5_000
_BRACED = r"(?:[^{}]|\{(?:[^{}]|\{[^{}]{0,200}\}){0,200}\}){1,200}"
_MATH = re.compile(
    r"(?P<block>\$\$(.{1,2000}?)\$\$|\\\[(.{1,2000}?)\\\])|\\\((.{1,500}?)\\\)"
    # As in Pandoc, so that "$5 and $6" stays money.
    rf"|\$(?=\S)([^$\n]{{1,300}})(?<=\S)\$(?![\w{{(])|(\\boxed\{{{_BRACED}\}})",
    re.DOTALL,
)
_TAGS = re.compile(
    r"m(ath|row|i|n|o|text|space|frac|sqrt|root|sub|sup|subsup|under|over|underover|table|tr|td|style|enclose)"
)
_ATTRIBUTES = {
    "display",
    "mathvariant",
    "stretchy",
    "fence",
    "form",
    "accent",
    "linethickness",
    "columnalign",
}


def rendered(text: str) -> Markup:
    text = printable(text.replace("\r\n", "\n"))
    if len(text) > _LONGEST_RENDERED:
        return Markup("<pre>{}</pre>").format(text)
    return Markup(_MARKDOWN.render(text))


def pretty(value: Any) -> str:
    """JSON, or text that is JSON, with indentation."""
    with suppress(ValueError, RecursionError):
        if isinstance(value, str) and value.startswith(("{", "[")):
            value = json.loads(value)
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, indent=2)


def short_number(value: float | None, signed: bool = False) -> str:
    return number(value, signed=signed, places=3)


def _find_math(state: StateInline, silent: bool) -> bool:
    if not (match := _MATH.match(state.src, state.pos, state.posMax)):
        return False
    if not silent:
        token = state.push("math", "", 0)
        token.content, token.markup = next(filter(None, match.groups()[1:])), match[0]
        token.block = bool(match["block"])
    state.pos = match.end()
    return True


def _render_math(_: Any, tokens: Sequence[Token], index: int, *__: Any) -> str:
    token = tokens[index]
    latex = token.content.replace("{aligned}", "{align*}")  # which the converter does know
    try:
        math = convert_to_element(latex, display="block" if token.block else "inline")
        has_link = any("href" in element.attrib for element in math.iter())
        return escape(token.markup) if has_link else _mathml(math)
    except Exception:  # the converter has an error class for each mistake in LaTeX
        return escape(token.markup)


def _mathml(element: Element) -> str:
    """Only known tags and attributes, since LaTeX can ask for links and styles too."""
    tag = element.tag if _TAGS.fullmatch(element.tag) else "mrow"
    kept = (f' {name}="{escape(value)}"' for name, value in element.items() if name in _ATTRIBUTES)
    inside = str(escape(printable(unescape(element.text or "")))) + "".join(map(_mathml, element))
    return f"<{tag}{''.join(kept)}>{inside}</{tag}>"


def _colour(code: str, language: str, _: str) -> str:
    with suppress(ClassNotFound):
        if language and len(code) <= _LONGEST_COLOURED:
            return str(highlight(code, get_lexer_by_name(language), HtmlFormatter(nowrap=True)))
    return ""


_MARKDOWN = MarkdownIt("commonmark", {"html": False, "breaks": True, "highlight": _colour})
# Entities and escapes stay as they were written, and indented text is not code.
_MARKDOWN.disable(
    ["link", "image", "autolink", "reference", "entity", "escape", "code", "lheading"]
)
_MARKDOWN.enable("table").inline.ruler.after("text", "math", _find_math)
_MARKDOWN.add_render_rule("math", _render_math)
