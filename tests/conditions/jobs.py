"""Small jobs, and the shortest ways to compile and run them."""

from textwrap import dedent

import pytest

from piecework.conditions import (
    Context,
    Evaluator,
    Facts,
    JobFileError,
    build_job,
    compile_job,
    decode,
    read_job,
)

NOW = 1_800_000_000
TOKEN = "0x5FbDB2315678afecb367f032d93F642f64180aa3"
WALLET = "0x70997970C51812dc3A010C7d01b50e0d17dc79C8"
OWNER, ACCOUNT, JOB_REGISTRY, OTHER, COMPANION = ("0x" + digit * 40 for digit in "abcde")
FACTS = {"now": NOW, "decimals": 6, "usdc": TOKEN.lower(), "job_registry": JOB_REGISTRY}
FACTS["event_trigger"] = COMPANION

TOP_UP = f"""\
name: keep the hot wallet topped up
duration: 30d
reward: 0.05
runs: 20
every: 10m
fund:
  - {{token: {TOKEN}, amount: 5000}}
vars:
  low: 100e6
  held:
    read: {TOKEN}
    function: balanceOf(address)(uint256)
    args: [{WALLET}]
  paid: {{start: 0, on_success: paid + 2 * low - held}}
when: held < low
calls:
  - to: {TOKEN}
    function: transfer(address,uint256)
    args: [{WALLET}, =2 * low - held]
until: paid >= 4000e6
"""
BASE = {"duration": "30d", "reward": "0.05", "calls": [{"to": OTHER, "function": "poke()"}]}


def file(text=""):
    """`text` first, so that its lines count from 1, then whatever else a job needs."""
    text = dedent(text).strip("\n") + "\n"
    keys = {line.split(":")[0] for line in text.split("\n")}
    text += "duration: 30d\n" * ("duration" not in keys) + "reward: 0.05\n" * ("reward" not in keys)
    acts = keys & {"calls", "executions", "upkeep", "resolver"}
    return text if acts else text + f"calls: [{{to: {OTHER}, function: poke()}}]\n"


def compiled(job, values=None, **facts):
    """From a whole file's text, or from the keys that differ from `BASE`."""
    job = read_job(job, values) if isinstance(job, str) else build_job(BASE | job, values=values)
    return compile_job(job, Facts(**FACTS | facts))


def definition(job, values=None, **facts):
    result = compiled(job, values, **facts)
    return decode(result.definition, result.metadata)


def error_of(job, values=None, **facts):
    with pytest.raises(JobFileError) as caught:
        compiled(job, values, **facts)
    return caught.value


def word(number):
    return (number % 2**256).to_bytes(32)


def reading(returns="uint256", **more):
    return {"read": OTHER, "function": f"get()({returns})", **more}


class Always(dict):
    """The same return data for every read."""

    def __init__(self, returned):
        self.returned = returned

    def __contains__(self, request):
        return True

    def __missing__(self, request):
        return self.returned


def run(job, results=None, *, now=NOW, variables=(), outside=None, values=None, log=None):
    context = Context(now, 100, 0, OWNER, ACCOUNT, variables, log)
    return Evaluator(
        definition(job, values), context, {} if results is None else results, outside or {}
    )


def start_values(evaluator):
    """The variables of a new automation. Each start may use those before it."""
    context, values = evaluator.context, [0] * len(evaluator.definition.variables)
    evaluator.context = context._replace(variables=values)
    try:
        for index, variable in enumerate(evaluator.definition.variables):
            values[index] = evaluator.value(variable.start)
        return values
    finally:
        evaluator.context = context
