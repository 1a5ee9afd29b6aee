"""Reading saved pages without a browser, and texts that pages must not change."""

import html
import random
import re
from pathlib import Path

import rollbook

PIECES = (
    *("2**10", "30*5 and 30*2", "__init__.py", "\n- 3x", "\n1. a\n1. b\n7. c", "\n# h", "\n> q"),
    *("$5 and $6", "$x$", "$$", "$$a - b$$", r"\(", r"\)", r"\[", r"\]", r"\(x^2 - 1\)", "`"),
    *(r"\(2^10\)", r"\(50% of 8\)", r"\({1, 2}\)", r"s/\(a\)/\1/", r"\frac{1}{2}", r"\boxed{-3}"),
    *("\n```python\n", "\n```\n", "\n~~~\n", "~~x~~", "[a](b)", "![a](b)", "<b>", "&amp;", "\\*"),
    *(
        "<think>",
        "</think>",
        "| a | b |\n|-|-|",
        "\n---\n",
        "\n    x",
        "\t",
        " ",
        "\n\n",
        "München",
    ),
    *"*_-+^{}#%&~'\"\\<>=!x7",
)


def tricky_texts(count):
    rng = random.Random(0)
    return [*PIECES, *("".join(rng.choices(PIECES, k=rng.randint(2, 14))) for _ in range(count))]


def read_pages(path):
    """Each page by its address, after checking that every link leads to one."""
    text = Path(path).read_text()
    found = re.findall(r'data-address="([^"]+)">(.*?</main>)', text, re.DOTALL)
    pages = {html.unescape(address): page for address, page in found}
    links = {html.unescape(link) for link in re.findall(r'<a [^>]*href="([^"]*)"', text)}
    assert {link.removeprefix("#") for link in links if not link.startswith("#turn-")} <= set(pages)
    assert not re.search(r'<[^>]* src="(?!data:)', text)
    return pages


def read_list(page, home=None):
    """The ids that a saved list holds, the total that it states, and the ids that its SQL gives."""
    members = re.search(r'data-members="([^"]*)"', page)
    total = int(re.search(r"of ([\d,]+) episodes?</b>", page)[1].replace(",", ""))
    sql = html.unescape(re.search(r'id="selection-sql">(.*?)</pre>', page)[1])
    listed = {row["episode_id"] for row in rollbook.query(sql, home=home)}
    return set(map(int, members[1].split())) if members else set(), total, listed
