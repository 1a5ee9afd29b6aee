from rollbook import Episode, collect_episode
from rollbook.reports.timeline import without_history
from tests.toys import Counter


def test_a_trace_grows_in_step_with_its_turns():
    def size(turns):
        episode = collect_episode(env=Counter, seed=0, generate_fn=lambda *_: "?", max_steps=turns)
        return len(without_history(episode).model_dump_json())

    assert size(200) < 2.1 * size(100)


def test_only_what_repeats_is_left_out():
    ask, answer, more = ({"role": "user", "content": text} for text in "abc")
    turns = [
        {"messages": [ask], "prompt": "A", "completion": "b"},
        {"messages": [ask, answer, more], "prompt": "ABC"},
        {"messages": [more], "prompt": "C"},
        {"prompt": "CD"},
    ]
    trimmed = without_history(Episode(task="t", turns=turns)).turns
    assert [(turn.messages, turn.prompt) for turn in trimmed] == [
        ([ask], "A"),
        ([more], None),
        ([more], "C"),
        ([], "D"),
    ]
