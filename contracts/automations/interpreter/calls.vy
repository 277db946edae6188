# pragma version 0.4.3
"""
@title Calls
@notice Builds an execution's calls, has the account make them, and judges their answers.
"""

from ...shared import errors
from .. import header
from .. import types
from . import machine
from . import opcodes
from . import picks
from . import request
from . import resolvers
from . import templates

uses: machine
uses: picks
uses: resolvers


interface Account:
    def perform(
        to: address, amount: uint256, allowance: uint256, data: Bytes[types.MAX_CALL_BYTES]
    ) -> (bool, uint256, Bytes[types.MAX_ANSWER_BYTES]): nonpayable


ENTRY_SIZE: constant(uint256) = 10
NONE_FAILED: constant(uint256) = max_value(uint256)

# Why the last call failed.
reason: transient(Bytes[types.MAX_REASON_BYTES])


@internal
def make_all(calls: uint256, allowance: uint256, resolver: uint256) -> uint256:
    """
    @return The index of the call that failed, or NONE_FAILED. The caller must undo the others.
    """
    error: bytes4 = errors.OK
    stack: DynArray[uint256, opcodes.MAX_STACK] = []
    for index: uint256 in range(request.fetch(calls) >> 248, bound=machine.MAX_CALLS):
        # program 2, template 2, pick 4, expect 2
        entry: uint256 = request.fetch(unsafe_add(calls, 1 + ENTRY_SIZE * index)) >> 176
        error, stack = machine.run(entry >> 64, machine.NO_READ)
        errors.check(error)
        errors.require(stack[0] >> 160 == 0, errors.OVERFLOW)
        expect: uint256 = entry & header.POINTER
        expected: uint256 = machine.require_value(expect) if expect != 0 else 0

        ok: bool = False
        answer: Bytes[types.MAX_ANSWER_BYTES] = b""
        ok, allowance, answer = self.make((entry >> 48) & header.POINTER, stack, allowance, resolver)
        if not ok:
            self.reason = convert(
                slice(answer, 0, min(len(answer), types.MAX_REASON_BYTES)),
                Bytes[types.MAX_REASON_BYTES],
            )
            return index

        how: uint256 = (entry >> 16) & header.COUNT
        if how >> 24 != picks.UNUSED:
            result: uint256 = 0
            ok, result = picks.pick(how, answer)
            if not ok or (expect != 0 and result != expected):
                self.reason = errors.as_bytes(errors.UNEXPECTED_RESULT)
                return index
            machine.saved[index] = result
    return NONE_FAILED


@internal
def make(
    template: uint256,
    stack: DynArray[uint256, opcodes.MAX_STACK],
    allowance: uint256,
    resolver: uint256,
) -> (bool, uint256, Bytes[types.MAX_ANSWER_BYTES]):
    """
    @return Whether it succeeded, what is left of `allowance`, and its answer.
    """
    data: Bytes[types.MAX_CALL_BYTES] = b""
    if resolver == 0:
        data = templates.fill(template, stack)
    else:
        data = resolvers.calldata_for(resolver, template)

    request.require_gas(allowance)
    return extcall Account(request.account()).perform(
        convert(stack[0], address), stack[1], allowance, data, skip_contract_check=True
    )
