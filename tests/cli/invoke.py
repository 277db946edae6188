"""Running a command in this process, which spares each test a second of imports."""

import asyncio
import json
from dataclasses import dataclass

from piecework.cli import main
from piecework.runtime import signals


@dataclass
class Outcome:
    status: int
    out: str
    err: str


class Cli:
    def __init__(self, deployment, folder, monkeypatch, capsys):
        self._monkeypatch = monkeypatch
        self._capsys = capsys
        # A command runs in a thread here, and only the main one can take signals.
        monkeypatch.setattr(signals, "call_on_signals", lambda stop: None)
        deployment.save(folder / "deployment.json")
        monkeypatch.setenv("PIECEWORK_DEPLOYMENT", str(folder / "deployment.json"))

    def use_key(self, wallet):
        self._monkeypatch.setenv("PIECEWORK_KEY", wallet.secret.hex())

    async def __call__(self, *arguments):
        self._capsys.readouterr()
        # In a thread, because a command starts a loop of its own.
        status = await asyncio.to_thread(_status_of, list(map(str, arguments)))
        return Outcome(status, *self._capsys.readouterr())

    async def json(self, *arguments):
        outcome = await self(*arguments, "--json")
        assert outcome.status == 0, outcome.err
        return json.loads(outcome.out)

    async def error(self, *arguments, status=1):
        outcome = await self(*arguments)
        assert (outcome.status, outcome.out) == (status, ""), outcome
        return outcome.err


def _status_of(arguments):
    try:
        return main(arguments)
    except SystemExit as stop:
        return stop.code
