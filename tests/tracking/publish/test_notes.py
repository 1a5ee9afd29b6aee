"""Users' notes in a description that Rollbook writes too."""

from hypothesis import given
from hypothesis import strategies as st

from rollbook.publish.client import add_notes, update_description
from rollbook.publish.protocol import MAX_TAG


def generated(number):
    return f"Mean reward **{number}**.\n\n- Finding {number}.\n\nRun `rollbook show abc`."


def visible(description):
    return [line for line in description.split("\n") if line.strip() and "<!--" not in line]


NOTES = st.text(min_size=1).filter(lambda text: text.strip() and "\r" not in text)


@given(st.lists(st.tuples(st.integers(0, 20), NOTES), max_size=5))
def test_notes_typed_anywhere_are_kept_in_order_and_our_lines_are_never_doubled(edits):
    description = update_description("", generated(0))
    for number, (place, note) in enumerate(edits, start=1):
        lines = description.split("\n")
        lines.insert(place, note)
        edited = "\n".join(lines)
        notes = [line for line in visible(edited) if line not in visible(generated(number - 1))]
        description = update_description(edited, generated(number))
        ours = visible(generated(number))
        assert [line for line in visible(description) if line not in ours] == notes
        assert [line for line in visible(description) if line in ours] == ours
        assert update_description(description, generated(number)) == description
        assert visible(add_notes("", description)) == notes


def test_a_line_of_ours_that_was_edited_is_the_users():
    edited = update_description("", generated(1)).replace("Finding 1.", "Finding 1. Not a bug!")
    assert visible(update_description(edited + " typed at the very end", generated(2))) == [
        *visible(generated(2)),
        "- Finding 1. Not a bug!",
        " typed at the very end",
    ]


def test_a_long_note_is_never_cut_to_make_room():
    for room in range(0, 200, 7):
        note = "x" * (MAX_TAG - room)
        description = update_description(update_description(note, generated(1)), generated(2))
        assert len(description) <= MAX_TAG
        kept, *ours = visible(description)
        assert (kept, ours) == (note, visible(generated(2))[: len(ours)])
    assert len(ours) == 3
