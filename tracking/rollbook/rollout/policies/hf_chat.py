"""Between messages and a Transformers model's tokens."""

from collections.abc import Collection, Sequence
from typing import Any

import jinja2

from rollbook.errors import InputError, first_line
from rollbook.records.episode import Message
from rollbook.rollout.policies.base import Reply, flat_prompt
from rollbook.rollout.policies.model_text import encodable, finish_reason
from rollbook.rollout.reasoning import CLOSE, OPEN

_PLACEHOLDER = "ROLLBOOK-ANSWER"


class Chat:
    """`owner` names the model in a message. `options` go to its chat template."""

    def __init__(self, tokenizer: Any, ends: Collection[int], owner: str, **options: Any) -> None:
        self.ends = ends
        self._tokenizer, self._owner, self._options = tokenizer, owner, options

    def prompt(self, messages: Sequence[Message]) -> str:
        if not self._tokenizer.chat_template:
            return flat_prompt(messages)
        first, *rest = messages
        try:
            prompt = self._render(messages)
            if first["role"] != "system" or first["content"].strip() in prompt:
                return prompt
        except jinja2.TemplateError as error:
            if first["role"] != "system":
                raise InputError(
                    f"{self._owner}: its chat template failed ({first_line(error)}): "
                    "mend or remove the checkpoint's chat_template.jinja"
                ) from error
        # The template refuses a system message, or drops it in silence.
        opening = {"role": "user", "content": f"{first['content']}\n\n{rest[0]['content']}"}
        return self.prompt([opening, *rest[1:]])

    def encode(self, prompt: str) -> list[int]:
        # A chat template writes the special tokens itself.
        return self._tokens(prompt, special=not self._tokenizer.chat_template)

    def encode_answer(self, completion: str) -> list[int]:
        """A completion as the model should have given it, with its end."""
        return [*self._tokens(completion), self._tokenizer.eos_token_id]

    def continuation(self, said: Sequence[int], message: Message) -> list[int]:
        """The tokens between what the model just said and its answer to the next message.

        Encoding the whole conversation again could split its words otherwise than it chose them.
        """
        exchange = [{"role": role, "content": _PLACEHOLDER} for role in ("user", "assistant")]
        tokens = self._tokens(self.prompt([*exchange, message]).split(_PLACEHOLDER, 2)[-1])
        is_ended_twice = said[-1] in self.ends and tokens[0] in self.ends
        return tokens[1:] if is_ended_twice else tokens

    def reply(self, context: Sequence[int], said: Sequence[int]) -> Reply:
        ended = said[-1] in self.ends
        completion = self._decode(said[:-1] if ended else said)
        return Reply(
            completion,
            finish_reason=finish_reason("stop" if ended else "length", completion),
            input_tokens=len(context),
            output_tokens=len(said),
            starts_in_reasoning=self._tokenizer.decode(context[-16:]).rstrip().endswith(OPEN),
        )

    def _decode(self, tokens: Sequence[int]) -> str:
        """Without special tokens, except the think tags, which some tokenizers count as such."""
        text = str(self._tokenizer.decode(tokens, skip_special_tokens=True))
        whole = str(self._tokenizer.decode(tokens))
        if all(text.count(tag) == whole.count(tag) for tag in (OPEN, CLOSE)):
            return text
        added = self._tokenizer.added_tokens_decoder.items()
        hidden = {i for i, token in added if token.special and token.content not in (OPEN, CLOSE)}
        return str(self._tokenizer.decode([token for token in tokens if token not in hidden]))

    def _render(self, messages: Sequence[Message]) -> str:
        return str(
            self._tokenizer.apply_chat_template(
                list(messages), tokenize=False, add_generation_prompt=True, **self._options
            )
        )

    def _tokens(self, text: str, special: bool = False) -> list[int]:
        return list(
            self._tokenizer.encode(encodable(text), add_special_tokens=special, verbose=False)
        )
