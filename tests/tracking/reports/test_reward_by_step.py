from hypothesis import given, settings
from hypothesis import strategies as st

from rollbook.reports.reward_by_step import reward_by_step

GAIN, LOSS = (0, 114, 178), (213, 94, 0)
SUMS, STEPS = st.floats(-1e290, 1e290), st.integers(0, 40)


def areas(image):
    return {colour: count for count, colour in image.getcolors(2**24)}


def test_the_bars_are_in_proportion_and_coloured_by_their_sign():
    drawn = areas(reward_by_step("run", 2, {0: 6.0, 1: -2.0}, {}))
    assert round(drawn[GAIN] / drawn[LOSS], 1) == 3


@settings(max_examples=25, deadline=None)
@given(st.text(), st.dictionaries(STEPS, SUMS, min_size=1), st.dictionaries(st.text(), SUMS))
def test_any_names_and_sums_give_a_picture_of_bounded_size(title, rewards, terms):
    image = reward_by_step(title, 1, rewards, {(name, None): terms[name] for name in terms})
    assert max(image.size) < 2000
