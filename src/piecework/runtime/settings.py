"""Settings from the environment: the field `name` is the variable `PIECEWORK_NAME`.

An entry point (a command, or a constructor of the SDK) calls `from_environment()` and passes the
values down. The string under each field is its description in the manual.
"""

import os
from typing import Any, ClassVar, Self

from pydantic import BaseModel, ConfigDict, ValidationError

from piecework.protocol.errors import InvalidInput, PieceworkError


class Settings(BaseModel):
    """The base of every group of settings. Its constructor never reads the environment."""

    model_config = ConfigDict(
        frozen=True, extra="forbid", defer_build=True, hide_input_in_errors=True
    )

    verbatim: ClassVar[bool] = False
    """Whether values are taken as they are. Otherwise they are stripped, and blank means unset."""

    @classmethod
    def from_environment(cls, **given: Any) -> Self:
        """Read the variables. Values that are given, and not None, take precedence.

        A validator's `ValueError` is reported under the variable's name, and its `PieceworkError`
        is raised as it is.
        """
        values = {name: value for name, value in given.items() if value is not None}
        for name in cls.model_fields.keys() - values.keys():
            text = os.environ.get(variable_of(name))
            if text is not None and (cls.verbatim or (text := text.strip())):
                values[name] = text
        try:
            return cls(**values)
        except ValidationError as error:
            fault = error.errors()[0]
        # Raised outside the handler, because the validation error holds the value.
        if isinstance(cause := fault.get("ctx", {}).get("error"), PieceworkError):
            raise cause
        why = fault["msg"].removeprefix("Value error, ")
        raise InvalidInput(f"The setting {variable_of(str(fault['loc'][0]))} is wrong: {why}.")


def variable_of(field: str) -> str:
    """Return the name of a field's environment variable."""
    return f"PIECEWORK_{field.upper()}"
