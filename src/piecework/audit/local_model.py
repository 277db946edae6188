"""A chat model from Hugging Face or a folder, run in this process as a reference."""

import asyncio
import json
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import tokenizers
from jinja2 import TemplateError
from jinja2.sandbox import ImmutableSandboxedEnvironment

from piecework.audit.llama import Llama, check_config, read_weights
from piecework.audit.scoring import AnswerScores, TokenScore
from piecework.protocol.errors import InvalidInput, PieceworkError
from piecework.protocol.payloads import JsonObject

_SMALL_FILES = ["config.json", "generation_config.json", "tokenizer*.json", "chat_template.jinja"]
_WEIGHTS = "model*.safetensors"


class LocalChatModel:
    """Scores answers from a model's weights and its sandboxed template. None of its code is run."""

    def __init__(self, name: str) -> None:
        # A folder's path stays out of the evidence, which is for others to read.
        self.name = Path(name).resolve().name if Path(name).expanduser().is_dir() else name
        try:
            self._load(name)
        except PieceworkError:
            raise
        except Exception as error:  # the hub's and the tokenizer's errors share no base class
            raise InvalidInput(
                f"The reference model {name} could not be loaded ({type(error).__name__}). Give a "
                "name on Hugging Face, or a folder with config.json, tokenizer.json, "
                "tokenizer_config.json and model.safetensors."
            ) from error

    def _load(self, name: str) -> None:
        folder = _fetch(name, _SMALL_FILES)
        config, settings = _read(folder / "config.json"), _read(folder / "tokenizer_config.json")
        check_config(config)
        file = folder / "chat_template.jinja"
        template = file.read_text("utf-8") if file.exists() else settings.get("chat_template")
        if not isinstance(template, str):
            raise InvalidInput(f"{name} has no chat template. Name the model that is sold.")
        markers = {key: _content(value) for key, value in settings.items() if key[-6:] == "_token"}
        jinja = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        self._template = jinja.from_string(template, markers | {"strftime_now": time.strftime})

        source = tokenizers.Tokenizer.from_file(folder / "tokenizer.json")
        source.truncation = source.padding = None
        self._tokenizer = source.compile()
        self._anchor = self._ids("a")
        file = folder / "generation_config.json"
        ends = (config | (_read(file) if file.exists() else {})).get("eos_token_id")
        self._ends = {*(ends if isinstance(ends, list) else [ends])}
        self._ends.update(self._ids(markers.get("eos_token", "")))
        self._model = Llama(config, read_weights(_fetch(name, [_WEIGHTS]).glob(_WEIGHTS)))
        self._model.logprobs(self._anchor, 1)  # Missing weights show now, before anything is paid.

    async def score(self, messages: Sequence[JsonObject], answer: str, most: int) -> AnswerScores:
        return await asyncio.to_thread(self._score, messages, answer, most)

    def _score(self, messages: Sequence[JsonObject], answer: str, most: int) -> AnswerScores:
        try:
            opening = self._template.render(messages=messages, add_generation_prompt=True)
        except TemplateError as error:
            raise InvalidInput(f"The reference model's chat template failed: {error}.") from None
        prompt, given = self._ids(opening), self._ids(answer)[:most]
        ids = prompt + given
        logprobs = self._model.logprobs(ids, len(given) + 1)
        *best, following = logprobs.argmax(axis=-1).tolist()
        tokens = [
            TokenScore(
                self._text(token),
                float(logprobs[n, token]),
                self._text(best[n]),
                float(logprobs[n, best[n]]),
                best[n] in ids[: len(prompt) + n],
            )
            for n, token in enumerate(given)
        ]
        stops = following in self._ends or self._text(following).isspace()
        return AnswerScores(tokens, continues=not stops)

    def _ids(self, text: str) -> list[int]:
        return list(self._tokenizer.encode(text, add_special_tokens=False).ids)

    def _text(self, token: int) -> str:
        # After another token, because some tokenizers drop a text's first space.
        return str(self._tokenizer.decode([*self._anchor, token])).removeprefix("a")


def _fetch(name: str, patterns: list[str]) -> Path:
    """Return the folder `name`, or else download those files of the model `name`."""
    if (folder := Path(name).expanduser()).is_dir():
        return folder
    from huggingface_hub import snapshot_download

    return Path(snapshot_download(name, allow_patterns=patterns))


def _read(path: Path) -> JsonObject:
    return dict(json.loads(path.read_bytes()))


def _content(marker: Any) -> Any:
    return (marker.get("content") if isinstance(marker, dict) else marker) or ""
