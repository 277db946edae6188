"""The real automation contracts on titanoboa's EVM, and tiny contracts for jobs to look at."""

from dataclasses import replace

import boa
from eth_utils import keccak

from piecework.conditions import Context, Evaluator, Facts, Missing, Mode, compile_job, decode
from piecework.conditions.encoding.encoder import encode
from tests.contracts.evm import PLENTY, Contract
from tests.contracts.market import CURATION, TREASURY, Market, deploy

OWNER, KEEPER = "0x" + "0a" * 20, "0x" + "0b" * 20
# Returns its calldata without the selector.
ECHO = bytes.fromhex("600436038060045f375ff3")
# Logs its calldata, and returns it without the selector.
RECORDER = bytes.fromhex("365f5f37365fa0600436036004f3")


def planted(code):
    address = "0x" + keccak(code)[:20].hex()
    boa.env.set_code(address, code)
    return address


def returning(returned):
    """A contract that always returns these bytes, or reverts for None."""
    if returned is None:
        return planted(bytes.fromhex("5f5ffd"))
    return planted(b"\x61" + len(returned).to_bytes(2) + bytes.fromhex("80600a5f395ff3") + returned)


def return_data_of(request):
    if request.mode is Mode.BALANCE:
        return boa.env.get_balance(request.target).to_bytes(32)
    with boa.env.anchor():
        done = boa.env.execute_code(request.target, OWNER, request.gas, data=request.data)
    return None if done.is_error else done.output


def locally(definition, context, act):
    """`act(run)`, with each read made when the run asks for it, as a keeper does."""
    results = {}
    run = Evaluator(definition, context, results)
    while True:
        try:
            return act(run)
        except Missing as missing:
            request = missing.request
        assert request not in results
        results[request] = return_data_of(request)


class Engine:
    def __init__(self):
        self.market = market = Market()
        self.token = market.token
        with boa.env.anchor():
            future = self._deploy_after(2)
        self.interpreter = deploy("AutomationInterpreter", future)
        code = deploy("AutomationAccount", future, self.interpreter.address)
        wiring = (self.interpreter, code, market.token, market.jobs)
        addresses = (contract.address for contract in wiring)
        self.registry = deploy("AutomationRegistry", *addresses, CURATION, TREASURY)
        self.token.mint(OWNER, 10**15, sender=CURATION)
        self.token.approve(self.registry.address, 2**255, sender=OWNER)

    @staticmethod
    def _deploy_after(others):
        empty = {"abi": [], "bytecode": "0x00"}
        return [Contract.deploy(empty, sender=CURATION) for _ in range(others + 1)][-1].address

    def compile(self, job, **facts):
        known = {"usdc": self.token.address, "job_registry": self.market.jobs.address}
        return compile_job(job, Facts(now=boa.env.timestamp, decimals=6, **known, **facts))

    def create(self, job, compute_jobs=(), *, guarded=True, **facts):
        made = self.compile(job, **facts)
        if not guarded:
            made = replace(made, definition=encode(replace(decode(made.definition), guarded=False)))
        terms = (made.definition, made.metadata, made.duration, made.budget, made.funds)
        salt = int(job.has_own_account).to_bytes(32)
        job_id = self.registry.create((*terms, compute_jobs, 10**9), salt, sender=OWNER)
        return Created(self.registry, job_id, made)


class Created:
    def __init__(self, registry, job_id, made):
        self.registry, self.id, self.bytes = registry, job_id, made.definition
        self.definition = decode(made.definition, made.metadata)

    @property
    def status(self):
        return self.registry.getJob(self.id)[0]

    @property
    def variables(self):
        return list(self.registry.variablesOf(self.id)[: len(self.definition.variables)])

    @property
    def context(self):
        row = self.registry.getJob(self.id)
        block = boa.env.evm.patch.block_number
        return Context(boa.env.timestamp, block, row[9], OWNER, row[3], self.variables)

    def execute(self, due=0):
        """Whether its calls succeeded. `recorded` is then the calldata that RECORDER got."""
        succeeded = self.registry.execute(
            self.id, 1, self.bytes, due, b"", sender=KEEPER, gas=PLENTY
        )
        entries = self.registry.computation.get_log_entries()
        self.recorded = [data for _, topics, data in entries if not topics]
        return succeeded
