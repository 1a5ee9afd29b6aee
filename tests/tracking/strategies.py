"""Episodes with everything in them that a database or a file format might choke on."""

import json

from hypothesis import strategies as st

from rollbook import Episode, flat_prompt

AWKWARD = ["\0", "\ud800", "\udfff", "\ufdd0", "\ufdd00000", "\ufdd0nan", "\\u0000", "'", "%", "奖"]
texts = st.lists(st.sampled_from([*AWKWARD, "😀", "a", "ab", "\n"]), max_size=4).map("".join)
numbers = st.none() | st.floats().map(lambda value: value + 0.0)  # SQLite has no negative zero
integers = st.none() | st.integers(-(2**63) + 1, 2**63 - 1)
flags = st.none() | st.booleans()
jsons = st.recursive(
    numbers | texts | st.booleans() | st.integers(),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(texts, inner, max_size=2),
    max_leaves=4,
)
maybe_text = st.none() | texts
objects = st.dictionaries(texts, jsons, max_size=2)
terms = st.dictionaries(texts, numbers, max_size=2)
messages = st.fixed_dictionaries({"role": texts}, optional={"content": texts | jsons, "id": jsons})


def _some(**fields):
    return st.fixed_dictionaries({}, optional=fields)


turns = _some(
    messages=st.lists(messages, max_size=3),
    **dict.fromkeys(["prompt", "completion", "reasoning", "finish_reason"], maybe_text),
    **dict.fromkeys(["input_tokens", "output_tokens"], integers),
    parsed_ok=flags,
    latency_s=numbers,
    cost=numbers,
    tool_calls=st.lists(objects, max_size=2),
)
steps = _some(
    **dict.fromkeys(["action", "observation"], jsons),
    turn=integers,
    action_label=maybe_text,
    reward=numbers,
    terms=terms,
    done=flags,
    info=objects,
)
episodes = st.builds(
    lambda task, fields: Episode(task=task, **fields),
    texts,
    _some(
        **dict.fromkeys(["seed", "sample", "train_step"], integers),
        **dict.fromkeys(["scenario", "difficulty", "group", "split", "error"], maybe_text),
        **dict.fromkeys(["total_reward", "env_reward", "terminal_reward", "score"], numbers),
        truth=jsons,
        metadata=objects,
        status=st.sampled_from(["ok", "truncated", "error"]),
        terms=terms,
        success=flags,
        outcomes=st.dictionaries(texts, numbers | flags, max_size=2),
        turns=st.lists(turns, max_size=3),
        steps=st.lists(steps, max_size=3),
        last_messages=st.lists(messages, max_size=2),
    ),
)

# Long enough to be stored as spans, or shared between episodes, and alike enough to be confused.
passages = st.builds(
    lambda head, body, times, tail: head + body * times + tail,
    *(texts, st.sampled_from(['ab "c"\n', "x, y: \x01\t\x7f ", "<think>é</think>"])),
    *(st.sampled_from([0, 15, 80]), texts),
)
_arguments = passages | st.fixed_dictionaries({"text": passages, "n": numbers})
_calls = st.builds(
    lambda call_id, name, given: {"id": call_id, "function": {"name": name, "arguments": given}},
    *(st.sampled_from([None, "a", "b"]), texts, _arguments),
)
_parts = st.one_of(
    st.fixed_dictionaries({"type": st.just("text"), "text": passages}),
    st.fixed_dictionaries({"type": st.just("image_url"), "image_url": passages}),
    st.fixed_dictionaries({"type": st.just("tool_use"), "name": texts, "input": _arguments}),
    st.fixed_dictionaries({"type": st.just("tool_result"), "content": passages}),
)
chat_messages = st.fixed_dictionaries(
    {
        "role": st.sampled_from(["assistant", "user", "tool", "assistant", "system"]),
        "content": passages | st.none() | st.lists(_parts, max_size=2),
    },
    optional={"tool_calls": st.lists(_calls, max_size=2), "reasoning_content": passages},
)
conversations = st.lists(chat_messages, max_size=8)


def _template(messages):
    return "".join(f"<{one['role']}>{one['content']}</s>" for one in messages) + "<think>"


@st.composite
def rollouts(draw):
    """A closed loop, whose history may slide, with observations that its messages show."""
    render = draw(st.sampled_from([flat_prompt, _template]))
    window, keeps_messages = draw(st.sampled_from([99, 1, 3, 4])), draw(st.booleans())
    system = [{"role": "system", "content": draw(passages)}]
    said, turns, steps = [], [], []
    for text, reply in draw(st.lists(st.tuples(passages, passages), min_size=1, max_size=5)):
        seen = draw(st.sampled_from([text, {"log": [text], "n": 1}, {"grid": [len(text)] * 50}]))
        shown = draw(st.sampled_from([text, f"See: {text}", json.dumps(seen, ensure_ascii=False)]))
        said.append({"role": "user", "content": shown})
        messages = system + said[-window:]
        turn = {"prompt": render(messages), "completion": reply}
        turns.append(turn | {"messages": messages} if keeps_messages else turn)
        steps.append({"observation": seen})
        said.append({"role": "assistant", "content": reply})
    return Episode(task="t", turns=turns, steps=steps)


long_episodes = rollouts() | conversations.map(lambda said: Episode(task="t", messages=said))


def exactly(episode):
    """Comparable, with NaN equal to itself and True unequal to 1."""
    return repr(episode.model_dump())
