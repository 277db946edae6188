# pragma version 0.4.3
# pragma evm-version cancun
"""
@title AutomationInterpreter
@license MIT
@notice Decides whether an automation runs, and has its account make the calls. It holds no money
        and keeps nothing between transactions.
@dev It never passes on a stranger's revert data as its own, so the registry can trust what it says.
     The entry points read their later arguments in place: see `request`.
"""

from .automations import header
from .automations import types
from .automations.interpreter import calls
from .automations.interpreter import machine
from .automations.interpreter import outside
from .automations.interpreter import picks
from .automations.interpreter import reads
from .automations.interpreter import request
from .automations.interpreter import resolvers
from .automations.interpreter import schedules
from .automations.interpreter import templates
from .automations.interpreter import texts
from .automations.interpreter import updates
from .shared import eip712
from .shared import errors

initializes: eip712
initializes: texts
initializes: templates
initializes: picks[texts := texts]
initializes: reads[picks := picks, templates := templates]
initializes: outside[eip712 := eip712, texts := texts]
initializes: machine[outside := outside, reads := reads, templates := templates, texts := texts]
initializes: updates[machine := machine]
initializes: resolvers[machine := machine, templates := templates]
# (mamushi cannot parse its own wrapping of this line.)
# fmt: off
initializes: calls[machine := machine, picks := picks, resolvers := resolvers, templates := templates]
# fmt: on
exports: (eip712.__interface__, outside.OUTSIDE_VALUE_TYPEHASH)


struct Query:
    target: address
    gasLimit: uint256
    data: Bytes[types.MAX_READ_BYTES]


struct Answer:
    ok: bool
    answer: Bytes[types.MAX_ANSWER_BYTES]


MAX_QUERIES: constant(uint256) = 32
MAX_KEEPERS: constant(uint256) = 32
MAX_EXECUTIONS: constant(uint256) = 16
EXECUTION_SIZE: constant(uint256) = 8

# The fields of the header that give a job variables or an `until`.
HAS_UPDATES: constant(uint256) = 255 << 224 | 65535 << 32

registry: public(immutable(address))


@deploy
def __init__(automation_registry: address):
    eip712.__init__("piecework Automations")
    registry = automation_registry


# The registry


@external
@nonreentrant
@raw_return
def run() -> Bytes[types.MAX_OUTCOME_BYTES]:
    """
    @notice Run the job, and answer with its outcome. If a call fails, revert with that instead,
            which undoes the others. An outcome starts with four zeros, and a refusal never does.
    """
    if msg.sender != registry:
        errors.check(errors.NOT_THE_REGISTRY)
    first: uint256 = request.fetch(0)
    if (first >> header.KEEPERS) & header.POINTER != 0:
        self.check_keeper((first >> header.KEEPERS) & header.POINTER)
    if (first >> header.SCHEDULE) & header.POINTER != 0:
        errors.require(
            schedules.is_due((first >> header.SCHEDULE) & header.POINTER), errors.NOT_DUE
        )

    machine.reset(first, (first >> header.VARIABLE_COUNT) & header.BYTE)
    outcome: uint256 = 0
    execution: uint256 = 0
    outcome, execution = self.choose((first >> header.EXECUTIONS) & header.POINTER)
    if (execution >> 16) & header.COUNT != 0:
        machine.preload((execution >> 16) & header.COUNT)

    if first & HAS_UPDATES == 0:
        failed_call: uint256 = self.act(first, execution)
        if failed_call != calls.NONE_FAILED:
            self.undo(first, outcome, failed_call, empty(updates.Prospect))
        return abi_encode(outcome)

    success: updates.Prospect = updates.foresee(first, updates.ON_SUCCESS)
    failure: updates.Prospect = updates.foresee(first, updates.ON_ERROR)
    failed_call: uint256 = self.act(first, execution)
    if failed_call != calls.NONE_FAILED:
        self.undo(first, outcome, failed_call, failure)
    return abi_encode(outcome | success.ending << types.ENDING, success.variables, b"")


@external
@nonreentrant
def start() -> DynArray[uint256, types.MAX_VARIABLES]:
    """
    @notice The variables of a new definition.
    """
    errors.require(msg.sender == registry, errors.NOT_THE_REGISTRY)
    first: uint256 = request.fetch(0)
    machine.reset(first, request.variable_count())
    return updates.start(first, request.word(request.PROGRAM))


# Anyone


@external
@nonreentrant
def evaluate(
    context: types.Context,
    definition: Bytes[types.MAX_DEFINITION_BYTES],
    inputs: Bytes[types.MAX_INPUT_BYTES],
    variables: DynArray[uint256, types.MAX_VARIABLES],
) -> uint256:
    """
    @notice The value of the program at `context.program`. It changes nothing.
    """
    machine.reset(request.fetch(0), len(variables))
    return machine.require_value(context.program)


@external
@view
def readMany(queries: DynArray[Query, MAX_QUERIES]) -> DynArray[Answer, MAX_QUERIES]:
    """
    @notice Static reads as a run makes them. Empty data reads the target's native balance.
    """
    answers: DynArray[Answer, MAX_QUERIES] = []
    for query: Query in queries:
        ok: bool = True
        answer: Bytes[types.MAX_ANSWER_BYTES] = abi_encode(query.target.balance)
        if len(query.data) != 0:
            request.require_gas(query.gasLimit)
            ok, answer = raw_call(
                query.target,
                query.data,
                max_outsize=types.MAX_ANSWER_BYTES,
                gas=query.gasLimit,
                is_static_call=True,
                revert_on_failure=False,
            )
        answers.append(Answer(ok=ok, answer=answer))
    return answers


# Internals


@internal
@view
def check_keeper(keepers: uint256):
    keeper: uint256 = request.word(request.KEEPER)
    for i: uint256 in range(request.fetch(keepers) >> 248, bound=MAX_KEEPERS):
        if request.fetch(keepers + 1 + 20 * i) >> 96 == keeper:
            return
    errors.check(errors.NOT_A_KEEPER)


@internal
def choose(executions: uint256) -> (uint256, uint256):
    """
    @return The first execution whose condition holds: its index, and when 2, preload 4, calls 2.
    """
    entry: uint256 = request.fetch(executions)
    for index: uint256 in range(entry >> 248, bound=MAX_EXECUTIONS):
        if index != 0:
            entry = request.fetch(executions + EXECUTION_SIZE * index)
        when: uint256 = (entry >> 232) & header.POINTER
        if when == 0 or machine.require_value(when) != 0:
            return index, entry << 8 >> 192
    raw_revert(errors.as_bytes(errors.CONDITION_FALSE))


@internal
def act(first: uint256, execution: uint256) -> uint256:
    """
    @return The index of the call that failed, or NONE_FAILED.
    """
    machine.state |= machine.AMONG_CALLS
    resolver: uint256 = first & header.POINTER
    if resolver != 0:
        resolvers.resolve(resolver, first & header.OFF_CHAIN != 0)
    return calls.make_all(
        execution & header.POINTER, (first >> header.GAS) & header.COUNT, resolver
    )


@internal
@view
def undo(first: uint256, execution: uint256, failed_call: uint256, prospect: updates.Prospect):
    if first & header.RETRY != 0:
        raw_revert(concat(errors.CALL_FAILED, abi_encode(failed_call, calls.reason)))
    outcome: uint256 = (
        execution | failed_call << types.FAILED_CALL | prospect.ending << types.ENDING
    )
    raw_revert(abi_encode(outcome, prospect.variables, calls.reason))
