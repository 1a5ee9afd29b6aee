"""Episodes with everything in them that a database or a file format might choke on."""

from hypothesis import strategies as st

from rollbook import Episode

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
    ),
)


def exactly(episode):
    """Comparable, with NaN equal to itself and True unequal to 1."""
    return repr(episode.model_dump())
