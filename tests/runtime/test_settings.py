import pytest
from pydantic import PositiveInt, field_validator

from piecework.protocol.errors import InvalidInput
from piecework.runtime.settings import Settings


class Example(Settings):
    size: PositiveInt = 1
    word: str | None = None

    @field_validator("word")
    @classmethod
    def _check(cls, word):
        if word == "own":
            raise InvalidInput("A message of its own.")
        if word == "secret":
            raise ValueError("give another word")
        return word


class Verbatim(Example):
    verbatim = True


def test_only_from_environment_reads_variables_and_given_values_win(monkeypatch):
    monkeypatch.setenv("PIECEWORK_SIZE", "5")
    assert Example().size == 1
    assert Example.from_environment(size=None).size == 5
    assert Example.from_environment(size=7).size == 7


@pytest.mark.parametrize(("text", "stripped"), [(" a ", "a"), (" ", None), ("", None)])
def test_values_are_stripped_unless_they_are_verbatim(monkeypatch, text, stripped):
    monkeypatch.setenv("PIECEWORK_WORD", text)
    assert Example.from_environment().word == stripped
    assert Verbatim.from_environment().word == text


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("SIZE", "0", "The setting PIECEWORK_SIZE is wrong: Input should be greater than 0."),
        ("WORD", "secret", "The setting PIECEWORK_WORD is wrong: give another word."),
        ("WORD", "own", "A message of its own."),
    ],
)
def test_an_error_names_the_variable_and_never_its_value(monkeypatch, name, text, message):
    monkeypatch.setenv(f"PIECEWORK_{name}", text)
    with pytest.raises(InvalidInput) as raised:
        Example.from_environment()
    assert (str(raised.value), raised.value.__context__) == (message, None)
