"""The rewards and the tool of `test_async_grpo.py`, which TRL's rollout process must import."""


def halve(number: int) -> int:
    """Halve a number.

    Args:
        number: An even number.
    """
    return number // 2


def correct(completions, half, **_):
    pairs = zip(completions, half, strict=True)
    return [float(completion[-1]["content"] == str(answer)) for completion, answer in pairs]


def brevity(completions, **_):
    return [-0.25 * sum(m["role"] == "assistant" for m in messages) for messages in completions]
