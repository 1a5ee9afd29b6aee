"""The base of what a command returns."""

from typing import Any

from pydantic import BaseModel, ConfigDict, model_serializer


class Result(BaseModel):
    """`as_dict` and `model_dump` give what the command's `--json` prints."""

    model_config = ConfigDict(frozen=True, arbitrary_types_allowed=True, defer_build=True)

    def as_dict(self) -> dict[str, Any]:
        """What `--json` prints."""
        shown = (name for name, field in type(self).model_fields.items() if not field.exclude)
        return {name: _as_json(getattr(self, name)) for name in shown}

    @model_serializer
    def _serialize(self) -> dict[str, Any]:
        return self.as_dict()

    def __str__(self) -> str:
        return repr(self)


def _as_json(value: Any) -> Any:
    if isinstance(value, BaseModel):
        return value.model_dump()
    return list(map(_as_json, value)) if isinstance(value, tuple) else value
