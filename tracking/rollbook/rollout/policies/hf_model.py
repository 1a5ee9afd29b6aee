"""A Transformers checkpoint or PEFT adapter: loading it, and its chat and tool formats."""

import copy
import sys
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import jinja2
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.utils import cached_file, find_adapter_config_file, logging

from rollbook.errors import InputError, RollbookError, first_line, require_extra
from rollbook.records.message import Message, ToolCall, content_parts, tool_calls_of
from rollbook.records.reasoning import MARK_TOKENS, OPEN, is_unclosed_mistral
from rollbook.rollout.policies.base import (
    CALL_TAGS,
    OPEN_CALL,
    Reply,
    ToolSchema,
    Warnings,
    as_text_messages,
    encodable,
    finish_reason,
    flat_prompt,
    for_template,
    prefill_of,
    split_calls,
    standard_call,
)

_PLACEHOLDER = "ROLLBOOK-ANSWER"
_TAGS = (*MARK_TOKENS, *CALL_TAGS)
_BETWEEN_CHANNELS = ("<|end|>", "<|start|>")
_NAME, _DESCRIPTION, _ARGUMENT, _RESULT = (f"rollbook_probe_{letter}" for letter in "abcd")
_PARAMETERS = {"type": "object", "properties": {"key": {"type": "string", "description": "A key."}}}
_TOOL = {"name": _NAME, "description": _DESCRIPTION, "parameters": _PARAMETERS}
_CALL = ToolCall("call_0_0", _NAME, {"key": _ARGUMENT})
_EXCHANGE: Sequence[Message] = (
    {"role": "user", "content": "Go."},
    {"role": "assistant", "content": "", "tool_calls": [_CALL.as_dict()]},
    {"role": "tool", "tool_call_id": _CALL.id, "name": _NAME, "content": _RESULT},
)


def load_checkpoint(name: str, option: str) -> tuple[Any, Any]:
    """The model, on the GPU if there is one, and its tokenizer. `option` names it in errors."""
    source = str(Path(name).expanduser()) if name.startswith("~") else name
    looks_local = not name or name.startswith((".", "/", "~")) or name.count("/") > 1
    if looks_local and not (name and Path(source).is_dir()):
        raise InputError(f"{option} is not a folder: give a checkpoint folder or a Hub name")
    device = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
    try:
        # An adapter's layers are randomly initialised before their weights are read.
        with _quiet(), torch.random.fork_rng(devices=[]):
            load = _load_adapter if find_adapter_config_file(source) else _load_whole
            # Half precision is slow on most CPUs, and rounds differently in every batch.
            model, tokenizer = load(source, torch.float32 if device.type == "cpu" else "auto")
            return model.to(device).eval(), tokenizer
    except RollbookError:
        raise
    except Exception as error:
        raise InputError(
            f"{option} could not be loaded ({first_line(error)}): give the folder or "
            "Hub name of a causal language model that needs no custom code, or of its adapter"
        ) from error


def _load_whole(source: str, dtype: Any) -> tuple[Any, Any]:
    return _load_model(source, dtype), _load_tokenizer(source)


def _load_adapter(source: str, dtype: Any) -> tuple[Any, Any]:
    require_extra("peft", "train", "a PEFT adapter")
    from peft import PeftConfig, PeftModel

    base = str(PeftConfig.from_pretrained(source).base_model_name_or_path)
    model = _load_model(base, dtype)
    try:
        cached_file(source, "tokenizer_config.json")
    except OSError:  # the adapter was saved without a tokenizer
        tokenizer = _load_tokenizer(base)
    else:
        tokenizer = _load_tokenizer(source)
    if len(tokenizer) > model.get_input_embeddings().num_embeddings:  # trained with added tokens
        model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    return PeftModel.from_pretrained(model, source, torch_device="cpu"), tokenizer


def _load_model(source: str, dtype: Any) -> Any:
    model, report = AutoModelForCausalLM.from_pretrained(
        source, dtype=dtype, trust_remote_code=False, output_loading_info=True
    )
    if missing := sorted(report["missing_keys"]):  # Transformers would fill them at random
        raise ValueError(f"it has no weights for {missing[0]}")
    return model


def _load_tokenizer(source: str) -> Any:
    tokenizer = AutoTokenizer.from_pretrained(source, trust_remote_code=False)
    if not tokenizer.encode("a", add_special_tokens=False):  # built from no files at all
        raise ValueError("its tokenizer was not saved with it")
    return tokenizer


@contextmanager
def _quiet() -> Iterator[None]:
    """Silence Transformers' loading reports, and show progress bars only on a terminal."""
    verbosity = logging.get_verbosity()
    hide_bars = logging.is_progress_bar_enabled() and not sys.stderr.isatty()
    logging.set_verbosity(logging.ERROR)
    if hide_bars:
        logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if hide_bars:
            logging.enable_progress_bar()


def context_window(model: Any) -> int | None:
    return getattr(model.config.get_text_config(), "max_position_embeddings", None)


def end_of_turn(tokenizer: Any) -> int | None:
    """The token that the chat template ends a reply with. A tuned base model writes it, though
    its configs name only the end of the text."""
    exchange = [{"role": "user", "content": "Go."}, {"role": "assistant", "content": _PLACEHOLDER}]
    with suppress(jinja2.TemplateError, ValueError, TypeError, IndexError):
        ending = tokenizer.apply_chat_template(exchange, tokenize=False).split(_PLACEHOLDER)[1]
        token: int = tokenizer.encode(ending.strip(), add_special_tokens=False)[0]
        is_added = token in tokenizer.added_tokens_decoder and token != tokenizer.unk_token_id
        return token if is_added else None
    return None


class Chat:
    """Converts between messages and tokens. `options` go to the chat template."""

    def __init__(self, tokenizer: Any, ends: Collection[int], name: str, **options: Any) -> None:
        self.tokenizer, self.end_tokens = tokenizer, ends
        self._name, self._options = name, options
        self._warnings = Warnings()

    @cached_property
    def _tool_format(self) -> "ToolFormat":
        return ToolFormat(self.tokenizer)

    def prompt(self, messages: Sequence[Message], tools: Sequence[ToolSchema] = ()) -> str:
        if any(map(_has_media, messages)):
            raise InputError(
                f"{self._name} takes only text, and a prompt has an image or a sound: serve the "
                "model, and use --policy openai:MODEL"
            )
        if tools and not self._tool_format.is_native:
            self._warnings.once(
                "tools",
                f"{self._name} has no chat template for tools whose calls Rollbook can read, so "
                "they are described in the system message, with the <tool_call> form. The model "
                "may not have been trained on that",
            )
            messages, tools = as_text_messages(messages, tools), ()
        if not self.tokenizer.chat_template:
            return flat_prompt(messages)
        shown = list(map(for_template, messages))
        if prefill := prefill_of(messages):
            opening = self._apply_template(shown[:-1], tools)
            if prefill.lstrip().startswith(OPEN) and opening.rstrip().endswith(OPEN):
                opening = opening.rstrip().removesuffix(OPEN)
            return opening + prefill
        return self._apply_template(shown, tools)

    def _apply_template(self, messages: list[Message], tools: Sequence[ToolSchema]) -> str:
        first, *rest = messages
        options = self._options | ({"tools": list(tools)} if tools else {})
        has_system = first["role"] == "system" and rest
        try:
            prompt: str = self.tokenizer.apply_chat_template(
                messages, tokenize=False, add_generation_prompt=True, **options
            )
            if not has_system or first["content"].strip() in prompt:
                return prompt
        except jinja2.TemplateError as error:
            if not has_system:
                raise InputError(
                    f"{self._name}: its chat template failed ({first_line(error)}): "
                    "fix or remove the checkpoint's chat_template.jinja"
                ) from error
        # The template rejects a system message, or silently drops it.
        opening = {"role": "user", "content": f"{first['content']}\n\n{rest[0]['content']}"}
        return self._apply_template([opening, *rest[1:]], tools)

    def encode(self, prompt: str) -> list[int]:
        # A chat template writes the special tokens itself.
        return self._tokens(prompt, special=not self.tokenizer.chat_template)

    def encode_answer(self, completion: str) -> list[int]:
        """A completion's tokens, followed by the end token."""
        return [*self._tokens(completion), self.tokenizer.eos_token_id]

    def continuation(
        self, generated: Sequence[int], added: Sequence[Message], tools: Sequence[ToolSchema] = ()
    ) -> list[int]:
        """The tokens between the model's last completion and its answer to the added messages.

        Encoding the whole conversation again could give other tokens than the model sampled.
        """
        exchange = [{"role": role, "content": _PLACEHOLDER} for role in ("user", "assistant")]
        tokens = self._tokens(self.prompt([*exchange, *added], tools).split(_PLACEHOLDER, 2)[-1])
        is_ended_twice = generated[-1] in self.end_tokens and tokens[0] in self.end_tokens
        return tokens[1:] if is_ended_twice else tokens

    def reply(
        self,
        context: Sequence[int],
        generated: Sequence[int],
        tools: Sequence[ToolSchema] = (),
        stop: Sequence[str] = (),
    ) -> Reply:
        ended = generated[-1] in self.end_tokens
        written = generated[:-1] if ended else generated
        text = self._decode(written)
        if stop and any(one in self.tokenizer.decode(written) for one in stop):
            text, ended = min((text.partition(one)[0] for one in stop), key=len), True
        is_opened = self.tokenizer.decode(context[-16:]).rstrip().endswith(OPEN)
        reply = Reply(
            text,
            finish_reason="stop" if ended else "length",
            input_tokens=len(context),
            output_tokens=len(generated),
            starts_in_reasoning=is_opened or (not ended and is_unclosed_mistral(text)),
        )
        if tools:
            reply = self._tool_format.read_calls(reply, context, written, tools)
        reason = finish_reason(reply.finish_reason, reply.completion, reply.tool_calls)
        return replace(reply, finish_reason=reason)

    def _decode(self, tokens: Sequence[int]) -> str:
        """Without special tokens, except the tags that we read, which some tokenizers count."""
        text = str(self.tokenizer.decode(tokens, skip_special_tokens=True))
        whole = str(self.tokenizer.decode(tokens))
        if all(text.count(tag) == whole.count(tag) for tag in _TAGS):
            return text
        added = self.tokenizer.added_tokens_decoder.items()
        kept = (*_TAGS, *_BETWEEN_CHANNELS)
        hidden = {i for i, token in added if token.special and token.content not in kept}
        return str(self.tokenizer.decode([token for token in tokens if token not in hidden]))

    def _tokens(self, text: str, special: bool = False) -> list[int]:
        tokens = self.tokenizer.encode(encodable(text), add_special_tokens=special, verbose=False)
        return list(tokens)


def _has_media(message: Message) -> bool:
    return any(part.get("type", "text") != "text" for part in content_parts(message))


class ToolFormat:
    is_native: bool
    """The template shows tools, calls and results, and we can read calls of that form."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        example = _render_exchange(tokenizer)
        shows_all = all(part in example for part in (_DESCRIPTION, _ARGUMENT, _RESULT))
        self._response_template = _response_template(tokenizer) if shows_all else None
        is_tagged = _CALL._replace(id=None).as_dict() in split_calls(example)[1]
        self.is_native = shows_all and bool(self._response_template or is_tagged)
        self._reads_tags = OPEN_CALL in example or not self.is_native

    def read_calls(
        self,
        reply: Reply,
        context: Sequence[int],
        generated: Sequence[int],
        tools: Sequence[ToolSchema],
    ) -> Reply:
        """The reply with its calls apart from its text."""
        # The parser would take a call that was cut off for a whole one.
        if self._response_template and reply.finish_reason != "length":
            with suppress(ValueError, TypeError, KeyError, RecursionError):
                message = self._tokenizer.parse_response(
                    list(generated), self._response_template, prefix=list(context), tools=tools
                )
                if calls := tool_calls_of(message):
                    return replace(
                        reply,
                        completion=(message.get("content") or "").strip(),
                        reasoning=message.get("reasoning_content") or message.get("thinking"),
                        starts_in_reasoning=False,
                        tool_calls=list(map(standard_call, calls)),
                    )
        if not self._reads_tags:
            return reply
        opening = OPEN if reply.starts_in_reasoning else ""
        text, calls = split_calls(opening + reply.completion)
        return replace(reply, completion=text.removeprefix(opening), tool_calls=calls)


def _render_exchange(tokenizer: Any) -> str:
    tools = [{"type": "function", "function": _TOOL}]
    with suppress(jinja2.TemplateError, TypeError, ValueError):
        messages = list(map(for_template, _EXCHANGE))
        return str(tokenizer.apply_chat_template(messages, tools=tools, tokenize=False))
    return ""


def _response_template(tokenizer: Any) -> Any:
    """The template that parses replies: the tokenizer's own, or else one that TRL has for it."""
    if own := getattr(tokenizer, "response_template", None):
        return own
    with suppress(ImportError, ValueError):
        from trl.chat_template_utils import add_response_schema

        return add_response_schema(copy.copy(tokenizer)).response_template
    return None
