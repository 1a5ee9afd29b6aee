"""A tool, and a scripted agent that calls it. From this folder:

rollbook evaluate --dataset sums.jsonl --reward exact --tools tool_agent:add --policy tool_agent:agent

With --policy openai:MODEL or hf:NAME, a real model gets the same tool.
"""  # noqa: E501

import re


def add(a: int, b: int) -> int:
    """Add two numbers.

    Args:
        a: The first number.
        b: The second number.
    """
    return a + b


def agent(messages):
    last = messages[-1]
    if last["role"] == "tool":
        return last["content"]
    a, b = map(int, re.findall(r"\d+", last["content"]))
    call = {"type": "function", "function": {"name": "add", "arguments": {"a": a, "b": b}}}
    return {"role": "assistant", "content": "I will add them.", "tool_calls": [call]}
