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
from .automations.interpreter import texts
from .automations.interpreter import updates
from .shared import eip712
from .shared import errors

initializes: eip712
initializes: texts
initializes: picks[texts := texts]
initializes: reads[picks := picks]
initializes: outside[eip712 := eip712, texts := texts]
initializes: machine[outside := outside, reads := reads, texts := texts]
initializes: updates[machine := machine]
initializes: resolvers[machine := machine]
initializes: calls[machine := machine, picks := picks, resolvers := resolvers]
exports: (eip712.__interface__, outside.OUTSIDE_VALUE_TYPEHASH)


struct Query:
    target: address
    gasLimit: uint256
    data: Bytes[types.MAX_CALL_BYTES]


struct Answer:
    ok: bool
    answer: Bytes[types.MAX_ANSWER_BYTES]


MAX_QUERIES: constant(uint256) = 32
MAX_KEEPERS: constant(uint256) = 32
MAX_EXECUTIONS: constant(uint256) = 16
EXECUTION_SIZE: constant(uint256) = 8

registry: public(immutable(address))


@deploy
def __init__(automation_registry: address):
    eip712.__init__("piecework Automations")
    registry = automation_registry


# The registry


@external
@nonreentrant
def run() -> types.Outcome:
    """
    @notice Run the job. If a call fails, revert with the outcome after the selector `UNDONE`.
    """
    errors.require(msg.sender == registry, errors.NOT_THE_REGISTRY)
    first: uint256 = request.fetch(0)
    keepers: uint256 = (first >> header.KEEPERS) & header.POINTER
    if keepers != 0:
        errors.require(self.names_the_caller(keepers), errors.NOT_A_KEEPER)
    schedule: uint256 = (first >> header.SCHEDULE) & header.POINTER
    if schedule != 0:
        errors.require(schedules.is_due(schedule), errors.NOT_DUE)

    variable_count: uint256 = (first >> header.VARIABLE_COUNT) & header.BYTE
    machine.reset(variable_count)
    index: uint256 = 0
    execution: uint256 = 0
    index, execution = self.choose((first >> header.EXECUTIONS) & header.POINTER)
    machine.preload((execution >> 16) & header.COUNT)

    success: types.Outcome = empty(types.Outcome)
    failure: types.Outcome = empty(types.Outcome)
    if variable_count != 0 or (first >> header.UNTIL) & header.POINTER != 0:
        success = updates.foresee(first, updates.ON_SUCCESS)
        failure = updates.foresee(first, updates.ON_ERROR)

    machine.known |= machine.AMONG_CALLS
    resolver: uint256 = (first >> header.RESOLVER) & header.POINTER
    if resolver != 0:
        resolvers.resolve(resolver, first & header.OFF_CHAIN != 0)
    failed_call: uint256 = calls.make_all(
        execution & header.POINTER, (first >> header.GAS) & header.COUNT, resolver
    )
    if failed_call == calls.NONE_FAILED:
        success.execution = index
        return success

    if first & header.RETRY != 0:
        raw_revert(concat(errors.CALL_FAILED, abi_encode(failed_call, calls.reason)))
    failure.execution = index
    failure.failed_call = failed_call
    failure.reason = calls.reason
    raw_revert(concat(types.UNDONE, abi_encode(failure)))


@external
@nonreentrant
def start() -> DynArray[uint256, types.MAX_VARIABLES]:
    """
    @notice The variables of a new definition.
    """
    errors.require(msg.sender == registry, errors.NOT_THE_REGISTRY)
    first: uint256 = request.fetch(0)
    machine.reset((first >> header.VARIABLE_COUNT) & header.BYTE)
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
    machine.reset(len(variables))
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
def names_the_caller(keepers: uint256) -> bool:
    keeper: uint256 = request.word(request.KEEPER)
    for i: uint256 in range(request.fetch(keepers) >> 248, bound=MAX_KEEPERS):
        if request.fetch(keepers + 1 + 20 * i) >> 96 == keeper:
            return True
    return False


@internal
def choose(executions: uint256) -> (uint256, uint256):
    """
    @return The first execution whose condition holds: its index, and when 2, preload 4, calls 2.
    """
    for i: uint256 in range(request.fetch(executions) >> 248, bound=MAX_EXECUTIONS):
        execution: uint256 = request.fetch(unsafe_add(executions, 1 + EXECUTION_SIZE * i)) >> 192
        if execution >> 48 == 0 or machine.require_value(execution >> 48) != 0:
            return i, execution
    raw_revert(errors.as_bytes(errors.CONDITION_FALSE))
