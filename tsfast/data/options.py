"""What a user can say about a table. Light to import: the command line builds its help from it."""

import codecs
from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, field_validator, model_validator

from ..configs import Config


def _name(value: object) -> object:
    """A frame's or an array's columns may be named by numbers."""
    return str(value) if isinstance(value, int) else value


def _several(value: object) -> object:
    if value is None:
        return ()
    return (value,) if isinstance(value, str | int) else value


Name = Annotated[str, BeforeValidator(_name)]
Names = Annotated[tuple[Name, ...], BeforeValidator(_several)]


class Spelling(Config):
    """How a file is written. Each file that a run reads may differ in these."""

    date_format: str | None = Field(None, description="For ambiguous dates, such as %d/%m/%Y.")
    decimal: Literal[".", ","] | None = Field(None, description="For ambiguous numbers: . or ,")
    encoding: str | None = Field(None, description="Of a text file, such as cp1252; else UTF-8.")
    missing: Names = Field(
        (), description="A further marker of missing values, such as -999; repeat it for more."
    )
    sheet: str | None = Field(None, description="Of a workbook; by default the first.")
    aggregate: Literal["mean", "sum"] | None = Field(
        None, description="Average or sum the rows whose times repeat or lie between steps."
    )

    @field_validator("encoding")
    @classmethod
    def _known_encoding(cls, name: str | None) -> str | None:
        try:
            return name and codecs.lookup(name).name
        except LookupError:
            raise ValueError(f"{name!r} is no encoding; try cp1252 or utf-16") from None


class ReadOptions(Spelling):
    """How to read a table. What is left out is found from the table."""

    time: Names = Field(
        (),
        description="The time column; repeat it for a time that is split, such as date and hour. "
        "By default, the first that holds dates.",
    )
    target: Names = Field((), description="A column to model; repeat it for more. By default, all.")
    id: Names = Field(
        (), description="A column that names the series, in a long file; repeat it for more."
    )
    known: Names = Field(
        (),
        description="A column known in advance, such as a price; repeat it for more. "
        "Its future comes from the last rows, whose targets are blank.",
    )
    holiday: Name | None = Field(None, description="A column that is not 0 on holidays.")
    freq: str | None = Field(
        None, description="The step, as pandas names it: 15min, h, D, B, W, MS. By default, found."
    )

    @model_validator(mode="after")
    def _one_role_a_column(self) -> Self:
        named = [*self.time, *self.target, *self.id, *self.known]
        for name in named:
            if named.count(name) > 1:
                raise ValueError(
                    f"the column {name!r} is named twice among time, target, id and known"
                )
        return self
