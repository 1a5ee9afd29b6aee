"""Building the whole prompt of a dataset's row, from columns, a template and images."""

import ast
import base64
import io
import json
import os
import re
import shlex
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from difflib import get_close_matches
from pathlib import Path
from string import ascii_uppercase
from typing import Any

from rollbook.errors import InputError, first_line
from rollbook.records.message import USER, Message, content_parts, role_of, text_of
from rollbook.records.values import plain

Row = Mapping[str, Any]
Prompt = str | list[Message]

_MAX_COLUMNS_SHOWN = 12
# A shell passes on \n as two characters. These LaTeX commands begin with the same two.
_TYPED_LINE_BREAK = re.compile(
    r"(?<!\\)\\n(?!(abla|e(?![.)])|e[gq]|ewline|[gl]eq|mid|o(indent|number|t|tin)|u)(?![a-zA-Z]))"
)
# The braces of a LaTeX command, as in \boxed{answer}, are matched and left as they are.
_FIELD = re.compile(r"(\\[a-zA-Z]{2,}|[\^_](?=\{\w\}))?\{([^{}]+)\}")
# The names of columns that hold part of a problem, by where they go in a prompt.
_INSTRUCTIONS = re.compile(r"system(_prompt)?|instructions?")
_CONTEXT = re.compile(
    r"(context|passage|paragraph|document|article|table|premise)s?|body|story|ctx|background"
)
_DETAILS = re.compile(r"inputs?|question|problem|query|hypothesis|starter_code")
CHOICES = re.compile(r"(\w+_)?(choices|options)|endings|candidates|alternatives|mc\d_targets")
_ONE_CHOICE = re.compile(r"(choice|option|op|answer|ending|sol|distractor)[_ ]?[a-j0-9]|[a-j]")

_IMAGE_COLUMNS = ("images", "image")
_OTHER_MEDIA = ("video", "videos", "audio", "audios")
_IMAGE_MARK = "<image>"
_IMAGE_TEXT = re.compile(
    r"data:image/|https?://|/9j/|iVBORw0K|.{1,1000}\.(png|jpe?g|gif|webp|bmp|tiff?)\Z", re.I
)
_SERVED_FORMATS = ("PNG", "JPEG", "GIF", "WEBP")


def list_columns(columns: Collection[str]) -> str:
    shown = [f"{name:.40}" for name in columns][:_MAX_COLUMNS_SHOWN]
    if len(columns) > len(shown):
        shown.append("...")
    return ", ".join(shown) or "none"


def has_value(value: Any) -> bool:
    if isinstance(value, str):
        return bool(value.strip())
    return bool(value) if isinstance(value, list) else value is not None


def read_cell(value: Any) -> Any:
    """A plain value. A CSV cell may hold a list or an object, as JSON or as pandas writes it."""
    if isinstance(value, str) and value.startswith(("[", "{")):
        for parse in (json.loads, ast.literal_eval):
            with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                return plain(parse(value))
    return plain(value, lambda unknown: unknown)


def are_messages(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(m, dict) and role_of(m) for m in value)


def labelled_choices(value: Any) -> dict[str, str]:
    """Each choice's text by its label, which is a letter unless the dataset has its own."""
    match value:
        case {"label": list(labels), "text": list(texts)}:
            return dict(zip(map(str, labels), map(_as_text, texts), strict=False))
        case {"choices": list(texts)}:  # without the marks of the right ones
            return labelled_choices(texts)
        case [{"label": _, "text": _}, *_]:
            return {str(one["label"]): _as_text(one["text"]) for one in value}
        case dict() if all(len(key) == 1 for key in value):
            return {key: _as_text(text) for key, text in value.items() if text is not None}
        case list():
            texts = list(map(_as_text, value))
            names = ascii_uppercase if len(texts) <= 26 else map(str, range(1, len(texts) + 1))
            choices = dict(zip(names, texts, strict=False))
            bare = {
                label: re.sub(rf"\A\(?{label}(\)|[.:] )\s*", "", text)
                for label, text in choices.items()
            }
            return bare if all(bare[label] != choices[label] for label in bare) else choices
    return {}


class Template:
    """The text of `--prompt-template`."""

    def __init__(self, text: str, columns: Collection[str]) -> None:
        text = text if "\n" in text else _TYPED_LINE_BREAK.sub("\n", text)
        self._text = text
        self._columns = {name.lower(): name for name in columns} | {name: name for name in columns}
        fields = [name for command, name in _FIELD.findall(text) if not command]
        self.columns = [column for name in fields if (column := self._column(name))]
        for name in fields:
            similar = get_close_matches(name.lower(), self._columns, 1, cutoff=0.75)
            if similar and not self._column(name):
                raise InputError(
                    f"--prompt-template has {{{name}}}, which is no column: did you mean "
                    f"{{{self._columns[similar[0]]}}}?"
                )
        if not self.columns:
            raise InputError(
                f"--prompt-template names no column: put one of {list_columns(columns)} in braces"
            )

    def fill(self, place: str, row: Row, are_text: bool) -> str:
        def replace(field: re.Match[str]) -> str:
            if field[1] or not (column := self._column(field[2])):
                return field[0]
            value = row.get(column)
            if images := _images_in(column, value):
                return _IMAGE_MARK * len(images)
            is_list = are_text and CHOICES.fullmatch(column.lower())
            value = read_cell(value) if is_list or not isinstance(value, str) else value
            if value and are_messages(value):
                raise InputError(
                    f"{place}: the {column} is a conversation, which --prompt-template cannot "
                    f"take: give --prompt-column {shlex.quote(column)}"
                )
            choices = labelled_choices(value)
            lines = (f"{label}. {text}" for label, text in choices.items())
            return "\n".join(lines) if choices else _as_text(value)

        if not any(has_value(row.get(column)) for column in self.columns):
            raise InputError(f"{place} has no {self.columns[0]}: fill it in, or remove the row")
        return _FIELD.sub(replace, self._text)

    def _column(self, name: str) -> str | None:
        return self._columns.get(name) or self._columns.get(name.lower())


def refuse_partial_prompt(
    name: str, rows: Sequence[Row], columns: Collection[str], prompt: str
) -> None:
    """Refuse a guessed prompt column if other columns hold parts of the problem that it lacks."""

    def is_lacking(column: str) -> bool:
        return any(
            " ".join(text.split()) not in " ".join(_as_text(row.get(prompt)).split())
            for row in rows
            for text in _texts(row.get(column))
            if not (len(column) == 1 and row.keys().isdisjoint("Aa"))
        )

    def matching(pattern: re.Pattern[str]) -> list[str]:
        return [one for one in columns if one != prompt and pattern.fullmatch(one.lower())]

    def lacking(*patterns: re.Pattern[str]) -> list[str]:
        return [one for pattern in patterns for one in matching(pattern) if is_lacking(one)]

    before, after = lacking(_INSTRUCTIONS, _CONTEXT), lacking(_DETAILS, CHOICES)
    choices = matching(_ONE_CHOICE)
    if len(choices) < 2 or not any(map(is_lacking, choices)):
        choices = []
    if missing := [*before, *after, *choices]:
        fields = [f"{{{one}}}" for one in (*before, prompt, *after)]
        fields += [f"{one[-1].upper()}. {{{one}}}" for one in choices]
        raise InputError(
            f"{name} has text in {list_columns(missing)} that its {prompt} lacks, and that the "
            f"model would not see: give --prompt-template {shlex.quote(' '.join(fields))}, or "
            f"--prompt-column {shlex.quote(prompt)} to send that alone"
        )


def refuse_unsent_media(name: str, rows: Sequence[Row], prompt: str) -> None:
    """Refuse a guessed prompt column if a row has media beyond the usual columns of images."""
    found: dict[str, None] = {}
    for row in rows:
        for column, value in row.items():
            if column.lower() in _OTHER_MEDIA and has_value(value):
                raise InputError(
                    f"{name} has the column {column}, and only text and images can be sent: give "
                    f"--prompt-column {shlex.quote(prompt)} to evaluate without it"
                )
            if not isinstance(value, str) and _images_in(column, value):
                found[column] = None
    if any(column.lower() not in _IMAGE_COLUMNS for column in found):
        template = " ".join(f"{{{column}}}" for column in (*found, prompt))
        raise InputError(
            f"{name} has images in {list_columns(found)}: say where they go, as in "
            f"--prompt-template {shlex.quote(template)}, or give --prompt-column "
            f"{shlex.quote(prompt)} to leave them out"
        )


def row_images(row: Row, template: Template | None) -> list[Any]:
    """The images of the columns that the template names, or else of `images` or `image`."""
    columns = template.columns if template else []
    named = [image for column in columns for image in _images_in(column, row.get(column))]
    usual = (
        _images_in(name, value) for name, value in row.items() if name.lower() in _IMAGE_COLUMNS
    )
    return named or next(filter(None, usual), [])


def with_images(place: str, prompt: Prompt, images: list[Any], folder: Path) -> Prompt:
    """The prompt with each image as a part of the type `image`, which `encode_images` finishes.

    An image goes where verl's `<image>` or TRL's empty part stands, or else before the user's
    first text. It is checked here, but encoded only when its episode runs.
    """
    if not images and (isinstance(prompt, str) or not any(map(_image_parts, prompt))):
        return prompt
    messages: list[Message] = (
        [{"role": USER, "content": prompt}] if isinstance(prompt, str) else prompt
    )
    if images:
        messages = [message | {"content": _split_at_marks(message)} for message in messages]
    parts = [part for message in messages for part in _image_parts(message)]
    empty = [part for part in parts if _source_of(part) is None]
    if not parts:
        first = next((one for one in messages if role_of(one) == USER), messages[0])
        parts = empty = [{"type": "image"} for _ in images]
        first["content"] = [*empty, *_as_parts(first.get("content"))]
    if (empty or images) and len(empty) != len(images):
        raise InputError(
            f"{place} has {len(images)} images, and its prompt has places for {len(empty)}: "
            "give one <image> for each"
        )
    for part, image in zip(empty, images, strict=True):
        part["image"] = image
    for part in parts:
        source, detail = _checked_image(place, _source_of(part), folder), part.get("image_url")
        part.clear()
        part.update(type="image", image=source)
        if isinstance(detail, dict) and detail.get("detail"):
            part["detail"] = detail["detail"]
    return messages


def prompt_images(prompt: Prompt) -> list[Any]:
    """The images that `with_images` has placed: URLs, paths, bytes or Pillow's images."""
    messages = [] if isinstance(prompt, str) else prompt
    return [part["image"] for message in messages for part in _image_parts(message)]


def encode_images(message: Message) -> Message:
    """The message in OpenAI's shape, with each image as a URL."""
    if not (images := _image_parts(message)):
        return message
    parts = [image_url_part(one) if one in images else one for one in message["content"]]
    return message | {"content": parts}


def image_url_part(part: dict[str, Any]) -> dict[str, Any]:
    detail = {"detail": part["detail"]} if "detail" in part else {}
    return {"type": "image_url", "image_url": {"url": _image_url(part["image"]), **detail}}


def _as_text(value: Any) -> str:
    if not has_value(value) or isinstance(value, str):
        return value or ""
    if are_messages(value):
        return "\n".join(text_of(message.get("content")) for message in value)
    return json.dumps(value, ensure_ascii=False, default=str)


def _texts(value: Any) -> Iterator[str]:
    """The text within a cell. A number counts only in a list, where it may be a choice."""
    value = plain(value)
    if isinstance(value, str):
        yield value
    elif isinstance(value, list | dict):
        items: Iterable[Any] = value.values() if isinstance(value, dict) else value
        for item in items:
            yield from [str(item)] if isinstance(item, int | float) else _texts(item)


def _images_in(column: str, value: Any) -> list[Any]:
    """Text is an image only in a column that is named so, since `image` may be a container's."""
    is_named = column.lower().startswith(("image", "img"))
    value = read_cell(value) if is_named or not isinstance(value, str | dict) else value

    def is_image(item: Any) -> bool:
        if isinstance(item, dict):
            is_encoded = item.keys() == {"bytes", "path"} and column.lower() not in _OTHER_MEDIA
            return (is_named or is_encoded) and _source_of(item) is not None
        if isinstance(item, str):
            return is_named and bool(_IMAGE_TEXT.match(item))
        return hasattr(item, "convert") or (is_named and isinstance(item, bytes))

    return list(filter(is_image, value if isinstance(value, list) else [value]))


def _image_parts(message: Message) -> list[dict[str, Any]]:
    return [part for part in content_parts(message) if part.get("type") in ("image", "image_url")]


def _as_parts(content: Any) -> list[Any]:
    return content if isinstance(content, list) else [{"type": "text", "text": text_of(content)}]


def _split_at_marks(message: Message) -> Any:
    if _IMAGE_MARK not in text_of(content := message.get("content")) or role_of(message) != USER:
        return content
    parts = []
    for part in _as_parts(content):
        if not (isinstance(part, dict) and part.get("text")):
            parts.append(part)
            continue
        for piece in filter(None, re.split(f"({_IMAGE_MARK})", part["text"])):
            parts.append({"type": "image"} if piece == _IMAGE_MARK else part | {"text": piece})
    return parts


def _source_of(image: Any) -> Any:
    """What the dictionaries of OpenAI, Anthropic, verl and `datasets` wrap an image in."""
    while isinstance(image, dict):
        keys = ("bytes", "image", "image_url", "url", "path", "source", "data")
        image = next((image[key] for key in keys if has_value(image.get(key))), None)
    return image


def _checked_image(place: str, image: Any, folder: Path) -> Any:
    from PIL import Image

    if hasattr(image := _source_of(image), "convert"):
        return image
    try:
        if isinstance(image, str):
            if image.startswith(("data:", "http://", "https://")):
                return image
            name = image.removeprefix("file://")
            paths = [path for path in (folder / name, Path(name)) if os.path.isfile(path)]  # noqa: PTH113
            if not paths and "." in name:
                raise OSError(f"there is no file {name:.200}")
            image = paths[0].resolve() if paths else base64.b64decode(image)
        Image.open(image if isinstance(image, Path) else io.BytesIO(image)).close()
    except (OSError, TypeError, ValueError, Image.DecompressionBombError) as error:
        reason = first_line(error).partition(" <")[0]
        raise InputError(
            f"{place} has an image that cannot be read ({reason}): fix it, or remove the row"
        ) from None
    return image


def _image_url(image: Any) -> str:
    from PIL import Image

    if isinstance(image, str):
        return image
    data = image.read_bytes() if isinstance(image, Path) else image
    opened = Image.open(io.BytesIO(data)) if isinstance(data, bytes) else data
    kind = str(opened.format)
    if opened is data or kind not in _SERVED_FORMATS:
        buffer, kind = io.BytesIO(), "PNG"
        opened.convert("RGBA" if opened.has_transparency_data else "RGB").save(buffer, kind)
        data = buffer.getvalue()
    return f"data:image/{kind.lower()};base64,{base64.b64encode(data).decode()}"
