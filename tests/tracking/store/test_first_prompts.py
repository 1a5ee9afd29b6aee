import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from rollbook import Episode
from rollbook.records.episode import prompt_hashes
from rollbook.records.frame import NO_PROMPT
from rollbook.records.run import Run
from rollbook.store.database import Store
from rollbook.store.episodes import add_episodes
from rollbook.store.reader import read_frame
from rollbook.store.runs import find_run
from rollbook.store.selection import Selection
from tests.stores import add_run
from tests.tracking import strategies
from tests.tracking.store.saved_stores import EPISODES
from tests.tracking.store.test_upgrades import REVISIONS, restore


def hashes(store, run):
    columns = read_frame(store, Selection.for_metrics(run.run_id))
    return list(zip(columns.prompt_hashes.tolist(), columns.system_hashes.tolist(), strict=True))


def test_the_stored_hash_never_changes():
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "奖?"}]
    assert prompt_hashes(Episode(turns=[{"messages": messages}])) == (
        5501649399581824100,
        1072788144732739598,
    )


def test_prompts_that_differ_only_in_an_image_have_different_hashes():
    def shown(url):
        content = [{"type": "text", "text": "What is it?"}, {"type": "image_url", "image_url": url}]
        return prompt_hashes(Episode(turns=[{"messages": [{"role": "user", "content": content}]}]))

    assert shown("a.png") == shown("a.png") != shown("b.png")


def test_the_frame_has_each_episodes_hashes(store):
    @settings(max_examples=15, phases=[Phase.generate], derandomize=True)
    @given(st.lists(strategies.episodes, min_size=4, max_size=4))
    def check(episodes):
        run = add_run(store, Run(label="run", kind="log"))
        add_episodes(store, run.run_id, [(-n, one) for n, one in enumerate(episodes)])
        expected = list(map(prompt_hashes, reversed(episodes)))
        assert hashes(store, run) == expected

    check()


@pytest.mark.parametrize("revision", REVISIONS)
def test_a_store_of_each_schema_gives_the_hashes(home, revision):
    restore(home, revision)
    expected = [prompt_hashes(Episode(**episode)) for episode in EPISODES]
    assert expected[0] != expected[1] == (NO_PROMPT, NO_PROMPT)
    with Store(home, write=True) as store:
        assert hashes(store, find_run(store, "odd")) == expected
