"""Decides which automation each job file stands for. No I/O."""

import itertools
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from piecework.automation.history import History
from piecework.automation.state import AutomationStatus, EndCause
from piecework.client.automations.apply.steps import raise_faults
from piecework.client.automations.registry import salt_of
from piecework.conditions import Definition, Job, decode_metadata


class FileMatch(NamedTuple):
    file: str
    job: Job
    history: History | None
    """The pending automation of its name, or else the newest that had it."""
    salt: str | None
    """For a creation. It is not random, so a plan shows the account that will be used."""


def name_of(history: History) -> str:
    return _plain(decode_metadata(history.job.metadata).name)


def _plain(name: str) -> str:
    """Drop differences that nobody can see, which would otherwise make a second automation."""
    return " ".join(unicodedata.normalize("NFC", name).split())


def is_live(history: History, now: int) -> bool:
    return history.job.status_at(now) is AutomationStatus.PENDING


def has_finished(history: History) -> bool:
    """Return whether it ended by its own rules, and was not deleted or left to expire."""
    return history.job.cause not in (EndCause.NONE, EndCause.DELETED, EndCause.EVICTED)


def name_faults(jobs: Mapping[str, Job]) -> list[str]:
    files = defaultdict[str, list[str]](list)
    for file, job in jobs.items():
        files[_plain(job.name)].append(file)
    unnamed = files.pop("", [])
    return [f"{file} has no `name`, by which `apply` knows its automation." for file in unnamed] + [
        f'{" and ".join(same)} have the same name, "{name}". Give each its own.'
        for name, same in files.items()
        if len(same) > 1
    ]


def match(jobs: Mapping[str, Job], histories: Sequence[History], now: int) -> list[FileMatch]:
    """Pair each job with one of its owner's `histories`, which are oldest first."""
    named = defaultdict[str, list[History]](list)
    for history in histories:
        named[name_of(history)].append(history)
    used = {history.events[0].args["salt"] for history in histories}
    matches, faults = [], []
    for file, job in jobs.items():
        name = _plain(job.name)
        live = [each for each in named[name] if is_live(each, now)]
        if len(live) > 1:
            ids = " and ".join(str(each.job.id) for each in live)
            faults.append(
                f'{file}: Automations {ids} have the same name, "{job.name}", and are pending. '
                "Keep one, and end any other with `piecework automation delete ID`."
            )
        salts = (f"{name}#{number}" for number in itertools.count(1))
        salt = next(each for each in salts if salt_of(each) not in used)
        found = next(reversed(live or named[name]), None)
        matches.append(FileMatch(file, job, found, salt if job.has_own_account else None))
    raise_faults(faults)
    return matches


def replacement_faults(
    ids: Collection[int], matches: Sequence[FileMatch], histories: Sequence[History], now: int
) -> list[str]:
    """Say which `ids` cannot be replaced. One replaced already passes, so a repeat works."""
    names = {_plain(each.job.name) for each in matches}
    ended = {h.job.id for h in histories if not is_live(h, now) and name_of(h) in names}
    return [
        f"Cannot replace automation {each}. It must be this owner's, have a file's name, and "
        "have ended."
        for each in ids
        if each not in ended
    ]


def to_prune(matches: Sequence[FileMatch], histories: Sequence[History], now: int) -> list[History]:
    """Return the pending automations that have a name, which no file has."""
    names = {_plain(each.job.name) for each in matches} | {""}
    strays = [each for each in histories if is_live(each, now) and name_of(each) not in names]
    known = [each.history for each in matches if each.history]
    if strays and not any(is_live(each, now) or has_finished(each) for each in known):
        ids = ", ".join(str(each.job.id) for each in strays)
        fault = (
            f"No file has the name of a pending automation, so --prune would delete every named "
            f"one ({ids}). Check the folder. If it is right, apply it once without --prune."
        )
        raise_faults([fault])
    return strays


def does_the_same(a: Definition, b: Definition) -> bool:
    """Return whether two make the same calls at the same times, whatever their text and prices."""
    return _behaviour(a) == _behaviour(b)


def _behaviour(d: Definition) -> object:
    state = [(each.start, each.on_success, each.on_error) for each in d.variables]
    reads = [(each.program, each.template, each.pick, each.url, each.path) for each in d.reads]
    check = d.resolver and (d.resolver.program, d.resolver.template)
    timing = d.schedule and (d.schedule.start, d.schedule.every, d.schedule.cron)
    return d.executions, state, reads, check, timing, d.event, d.runs, d.until, d.stop_when
