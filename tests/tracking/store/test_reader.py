"""Every way to read a selection gives the same episodes, and so does the selection's own SQL."""

import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import rollbook
from rollbook import Episode, InputError
from rollbook.records.run import TRAINING, Run
from rollbook.store import reader
from rollbook.store.episodes import add_episodes, supersede_episodes
from rollbook.store.query import run_query
from rollbook.store.selection import EpisodeRow, Page, Selection
from tests.stores import add_run
from tests.toys import record

# Text that means something to SQL, to a driver or to a terminal, and near misses for each.
NAMES = [
    "a",
    "A",
    "a_c",
    "abc",
    "5%",
    "it's \\ :x %(y)s ?; --",
    "a\0c",
    "a\x1bc",
    "a \n b",
    "\ud800😀",
]
SPLITS = ["train", "eval"]


def random_episode(rng):
    def name():
        return rng.choice(NAMES)

    return Episode(
        task=name(),
        train_step=rng.choice([None, 0, 1, 2]),
        group=rng.choice([None, name()]),
        split=rng.choice([None, *SPLITS]),
        status=rng.choice(["ok", "ok", "truncated", "error"]),
        success=rng.choice([None, True, False]),
        outcomes={name(): rng.choice([True, False, 0.5, None]) for _ in range(4)},
        steps=[{"terms": {name(): rng.choice([-1, 0, 2])}} for _ in range(3)],
        turns=[
            {key: f"<{name()}>" for key in rng.sample(["prompt", "completion", "reasoning"], 2)}
            for _ in range(rng.randrange(3))
        ],
    )


@pytest.fixture
def stored(store):
    """A training and an evaluation, as the run and the record of each episode that counts."""
    rng, found = random.Random(0), {}
    for kind in (TRAINING, "log"):
        run = add_run(store, Run(label=kind, kind=kind))
        episodes = [random_episode(rng) for _ in range(60)]
        ids = add_episodes(store, run.run_id, list(zip(range(60, 0, -1), episodes, strict=True)))
        supersede_episodes(store, ids[:5])
        found |= {i: (run, episode) for i, episode in zip(ids[5:], episodes[5:], strict=True)}
    return found


def matches(selection, episode_id, run, episode):
    """The definition of each condition, in plain Python."""
    lists = [
        (run.run_id, selection.run_ids),
        (episode_id, selection.episode_ids),
        (episode.task, selection.tasks),
        (episode.group, selection.groups),
        (episode.split, selection.splits),
        (episode.status, selection.statuses),
    ]
    steps, counts = selection.train_steps, episode.status != "error"
    terms = {name for step in episode.steps for name, value in step.terms.items() if value}
    texts = [text for t in episode.turns for text in (t.prompt, t.completion, t.reasoning) if text]
    return (
        all(allowed is None or value in allowed for value, allowed in lists)
        and (steps is None or episode.train_step in range(steps[0], steps[1] + 1))
        and not (selection.without_trainer_eval and (run.kind, episode.split) == (TRAINING, "eval"))
        and (selection.success is None or (counts and episode.success == selection.success))
        and all(counts and episode.outcomes.get(k) == v for k, v in selection.outcomes.items())
        and (selection.term is None or (counts and selection.term in terms))
        and (selection.contains is None or any(selection.contains in text for text in texts))
    )


def selections(run_ids):
    def some(values):
        return st.lists(st.sampled_from(values), max_size=4)

    conditions = {
        "run_ids": some(run_ids),
        "episode_ids": st.lists(st.integers(0, 125), max_size=60, unique=True),
        "train_steps": st.tuples(st.integers(0, 2), st.integers(0, 2)),
        "without_trainer_eval": st.just(True),
        "tasks": some(NAMES),
        "groups": some(NAMES),
        "splits": some(SPLITS),
        "statuses": some(["ok", "truncated", "error"]),
        "success": st.booleans(),
        "outcomes": st.dictionaries(
            st.sampled_from(NAMES), st.sampled_from([True, False, 0.5]), max_size=2
        ),
        "term": st.sampled_from(NAMES),
        "contains": st.sampled_from(NAMES),
    }
    chosen = st.lists(st.sampled_from(list(conditions)), min_size=1, max_size=3)
    return chosen.flatmap(lambda keys: st.builds(Selection, **{k: conditions[k] for k in keys}))


def rows(store, sql):
    with run_query(store, sql) as answer:
        return [EpisodeRow(*row) for row in answer.rows]


PAGES = st.builds(
    Page, st.integers(0, 40), st.integers(0, 9), st.sampled_from(EpisodeRow._fields), st.booleans()
)


@pytest.mark.slow
def test_the_reader_and_the_sql_give_the_episodes_that_match(store, stored):
    run_ids = list(dict.fromkeys(run.run_id for run, _ in stored.values()))

    @settings(max_examples=100)
    @given(selections(run_ids), PAGES)
    def check(selection, page):
        assert_agreement(store, stored, selection, page)

    check()


def assert_agreement(store, stored, selection, page):
    expected = [i for i, (run, episode) in stored.items() if matches(selection, i, run, episode)]
    assert selection.sql().isprintable()
    assert [row.episode_id for row in rows(store, selection.sql())] == expected
    assert reader.count_episodes(store, selection) == len(expected)
    assert rows(store, selection.sql(page)) == reader.read_page(store, selection, page)

    in_plan_order = sorted(expected, key=lambda i: (stored[i][0].run_id, -i))
    assert list(reader.read_ids(store, selection)) == in_plan_order
    columns = reader.read_frame(store, selection)
    assert columns.ids.tolist() == in_plan_order
    assert columns.tasks.tolist() == [stored[i][1].task for i in in_plan_order]
    if selection != Selection.of_ids(selection.episode_ids) or selection.episode_ids is None:
        found = [(i, episode.task) for i, episode in reader.read_episodes(store, selection)]
        assert found == list(zip(in_plan_order, columns.tasks, strict=True))


@pytest.mark.parametrize("field", ["tasks", "term", "contains"])
def test_each_awkward_name_matches_itself_and_nothing_else(store, stored, field):
    for name in NAMES:
        selection = Selection(**{field: [name] if field == "tasks" else name})
        expected = [i for i, found in stored.items() if matches(selection, i, *found)]
        assert expected
        assert [row.episode_id for row in rows(store, selection.sql())] == expected
        assert sorted(reader.read_ids(store, selection)) == expected


@pytest.mark.parametrize("descending", [False, True])
def test_pages_cover_a_listing_in_order_with_missing_values_last(store, stored, descending):
    def key(episode_id):
        step = stored[episode_id][1].train_step
        return step is None, (step or 0) * (-1 if descending else 1), episode_id

    pages = (Page(25, offset, "train_step", descending) for offset in range(0, 150, 25))
    found = [row for page in pages for row in reader.read_page(store, Selection(), page)]
    assert [row.episode_id for row in found] == sorted(stored, key=key)
    assert [row.task for row in found] == [stored[row.episode_id][1].task for row in found]


def test_ids_alone_are_read_in_the_order_given_even_if_superseded(store, stored):
    assert 2 not in stored
    assert [i for i, _ in reader.read_episodes(store, Selection.of_ids([9, 2, 70]))] == [9, 2, 70]


@pytest.mark.slow
def test_a_hundred_thousand_ids_can_be_selected(store, stored):
    selection = Selection.of_ids(range(0, 200_000, 2))
    expected = [i for i in stored if i % 2 == 0]
    assert [row.episode_id for row in rows(store, selection.sql())] == expected
    assert sorted(reader.read_frame(store, selection).ids) == expected


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"limit": 5, "order": "reward; --"}, "use one of episode_id"),
        ({"limit": -1}, "the limit is -1"),
        ({"limit": 5, "offset": 2**63}, "the offset is"),
    ],
)
def test_a_bad_page_is_refused(options, message):
    with pytest.raises(InputError, match=message):
        Page(**options)


def test_ctrl_c_between_a_request_and_its_answer_is_only_an_interrupt(store):
    def interrupted():
        with store.reading() as connection:
            if pgconn := getattr(connection.connection.driver_connection, "pgconn", None):
                pgconn.send_query(b"SELECT 1")
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        interrupted()
    assert reader.count_episodes(store, Selection()) == 0


def test_any_text_that_the_views_show_is_found(store):
    long = "A system prompt that episodes share. " * 20
    first = [{"role": "system", "content": long}, {"role": "user", "content": "Begin"}]
    turns = [
        [{"messages": first, "completion": "Done"}],
        # A window that slides, so that the second prompt is stored as two spans of the first.
        [
            {"prompt": "Q" * 300 + "A" * 300 + "B" * 300, "completion": "Go on"},
            {"prompt": "Q" * 300 + "B" * 300 + "last", "completion": "Done"},
        ],
    ]
    record([{"task": "t", "turns": own} for own in turns])
    shown = rollbook.query("SELECT episode_id, content FROM messages")
    assert len(shown) == 7
    for row in shown:
        found = reader.read_ids(store, Selection(contains=row["content"]))
        assert row["episode_id"] in found
