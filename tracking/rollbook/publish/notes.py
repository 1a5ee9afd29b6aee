"""Sharing a run's description in MLflow with the notes that users type into it.

A closing comment, which MLflow does not display, holds a checksum of each line that Rollbook wrote.
Every other line is the user's, including one of ours that they edited. The checksums are in the
text rather than in a tag, so that they still match when a user saves an editor opened long ago.
"""

import hashlib
import re
from itertools import groupby

from rollbook.publish.messages import MAX_TAG

DESCRIPTION_TAG = "mlflow.note.content"
_COMMENT = "<!-- Rollbook updates its own lines and keeps yours: {} -->"
_CHECKSUMS = re.compile(_COMMENT.format("([0-9a-f ]*)"))
# Earlier releases wrote no checksums, so their lines are recognised by the wording they used.
_OLD_ENDING = r"(Open `report\.html` among the artifacts, or run|Run) `rollbook show \w+`\."
_REST_OF_SENTENCE = r"((?!\. ).)*[.…]"
_OLD_LINE = re.compile(
    "|".join(
        (
            _OLD_ENDING,
            r"([\d,]+ episodes?( of [\d,]+ tasks?)?, \d+ errored(, \d+ truncated)?\.)?"
            r"( ?(Mean reward|Success rate) \*\*\S+\*\*( \(95% interval \S+ to \S+\))?\.)*",
            r"- (Reward audit|misaligned_reward|rank_inversion|suspect_term|farmed_term"
            r"|unparsed_pays|reward_up_outcome_flat|no_learning_signal|collapse|terms_do_not_sum)"
            rf"( \(weaker\))?: {_REST_OF_SENTENCE}",
            r"- .+&#64;\d+ (is (better|worse) than|cannot be (told apart from|compared with)) "
            rf".+&#64;\d+ on \S+: {_REST_OF_SENTENCE}",
            r"- Steps [\d, -]+ were replayed after a resume, .* The later one holds\.",
        )
    )
)


def update_description(current: str, generated: str) -> str:
    """`current` with Rollbook's lines replaced. If it is too long, ours are left out."""
    before, after = _notes_around(current)
    lines = generated.splitlines()
    for count in range(len(lines), 0, -1):
        ours = "\n".join(lines[:count]).strip()
        comment = _COMMENT.format(" ".join(map(_checksum, filter(None, lines[:count]))))
        if len(text := _paragraphs(before, ours, comment, after)) <= MAX_TAG:
            return text
    return _paragraphs(before, after)


def add_notes(current: str, other: str) -> str:
    """`current`, followed by any notes of another description that it lacks."""
    return _paragraphs(current, *(note for note in _notes_around(other) if note not in current))


def _notes_around(description: str) -> tuple[str, str]:
    """What users wrote before Rollbook's first line, and after it."""
    checksums = " ".join(_CHECKSUMS.findall(description)).split()
    is_old = not checksums and re.search(_OLD_ENDING, description)

    def is_ours(line: str) -> bool:
        if not (line := line.strip()):
            return False
        return bool(_OLD_LINE.fullmatch(line)) if is_old else _checksum(line) in checksums

    lines = _CHECKSUMS.sub("", description).split("\n")
    first, *rest = (
        "" if is_generated else "\n".join(group).strip("\r\n")
        for is_generated, group in groupby(lines, is_ours)
    )
    return first, _paragraphs(*rest)


def _paragraphs(*texts: str) -> str:
    return "\n\n".join(text for text in texts if text.strip())


def _checksum(line: str) -> str:
    return hashlib.sha256(line.strip().encode()).hexdigest()[:8]
