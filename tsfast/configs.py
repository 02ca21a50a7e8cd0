"""Typed options, whose mistakes are reported in one line."""

from collections.abc import Mapping
from typing import Annotated, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError


def _no_flag(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError(f"must be a number; got {value}")
    return value


Integer = Annotated[int, BeforeValidator(_no_flag)]
Count = Annotated[Integer, Field(ge=1)]
Rate = Annotated[float, BeforeValidator(_no_flag), Field(ge=0, allow_inf_nan=False)]


def explain(error: ValidationError) -> str:
    """The first mistake: which option, what was expected and what came."""
    mistake = error.errors()[0]
    name = ".".join(map(str, mistake["loc"]))
    match mistake["type"]:
        case "missing":
            return f"{name} is missing"
        case "extra_forbidden":
            return f"{name} is not an option"
        case "value_error":
            return f"{name} {mistake['ctx']['error']}".strip()
    expected = mistake["msg"].replace("Input should", "must")
    return f"{name} {expected}; got {mistake['input']!r:.80}".strip()


class Config(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    @classmethod
    def of(cls, options: Mapping[str, object]) -> Self:
        """Raises a `ValueError` of one line that names the first wrong option."""
        for name in options.keys() - cls.model_fields.keys():
            raise ValueError(f"{name} is not an option; there are {', '.join(cls.model_fields)}")
        try:
            return cls.model_validate(options)
        except ValidationError as error:
            raise ValueError(explain(error)) from None
