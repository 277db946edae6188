# pragma version 0.4.3
"""
@title Calls
@notice Builds an execution's calls, has the account make them, and judges their answers.
"""

from ...shared import errors
from .. import header
from .. import types
from . import machine
from . import picks
from . import request
from . import resolvers
from . import templates

uses: machine
uses: picks
uses: resolvers
uses: templates

ENTRY_SIZE: constant(uint256) = 10
NONE_FAILED: constant(uint256) = max_value(uint256)

# The two bytes of a PUSH of nothing, and those with END after them.
PUSH_ZERO: constant(uint256) = 1 << 8
PUSH_ZERO_AND_END: constant(uint256) = 1 << 16

PERFORM: constant(bytes4) = method_id("perform(address,uint256,uint256,bytes)", output_type=bytes4)

# Why the last call failed.
reason: transient(Bytes[types.MAX_REASON_BYTES])


@internal
def make_all(calls: uint256, allowance: uint256, resolver: uint256) -> uint256:
    """
    @return The index of the call that failed, or NONE_FAILED. The caller must undo the others.
    """
    entry: uint256 = request.fetch(calls)
    for index: uint256 in range(entry >> 248, bound=machine.MAX_CALLS):
        # program 2, template 2, pick 4, expect 2, after a byte that is not the entry's
        if index != 0:
            entry = request.fetch(calls + ENTRY_SIZE * index)
        template: uint256 = (entry >> 216) & header.POINTER
        how: uint256 = (entry >> 184) & header.COUNT
        expect: uint256 = (entry >> 168) & header.POINTER

        expected: uint256 = machine.require_value(expect) if expect != 0 else 0
        program: uint256 = (entry >> 232) & header.POINTER

        # Most programs only push an address and no value, and need no machine for that.
        code: uint256 = request.fetch(program)
        bits: uint256 = unsafe_sub(code >> 240, PUSH_ZERO) << 3
        call: machine.Result = machine.Result(
            fault=errors.OK, first=code << 16 >> unsafe_sub(256, bits), last=0
        )
        if bits > 160 or code << 16 << bits >> 232 != PUSH_ZERO_AND_END:
            call = machine.run(program, machine.FOR_CALL)
            errors.check(call.fault)
            errors.require(call.first >> 160 == 0, errors.OVERFLOW)

        report: Bytes[types.MAX_REPORT_BYTES] = b""
        plain: Bytes[templates.PLAIN_BYTES + 3] = templates.if_plain(template)
        if resolver != 0:
            resolvers.build_call(resolver, template)
            report = self.make_resolved(call.first, call.last, allowance)
        elif len(plain) == 0:
            report = self.make(call.first, call.last, allowance, template)
        else:
            request.require_gas(allowance)
            report = raw_call(
                request.account(),
                abi_encode(call.first, call.last, allowance, plain, method_id=PERFORM),
                max_outsize=types.MAX_REPORT_BYTES,
            )
        allowance = extract32(report, 0, output_type=uint256)
        if allowance == types.CALL_FAILED:
            length: uint256 = min(len(report) - 32, types.MAX_REASON_BYTES)
            self.reason = convert(slice(report, 32, length), Bytes[types.MAX_REASON_BYTES])
            return index

        if how >> 24 != picks.UNUSED:
            ok: bool = False
            result: uint256 = 0
            ok, result = picks.pick(how, report, 32)
            if not ok or (expect != 0 and result != expected):
                self.reason = errors.as_bytes(errors.UNEXPECTED_RESULT)
                return index
            machine.saved[index] = result
    return NONE_FAILED


@internal
def make(
    to: uint256, amount: uint256, allowance: uint256, template: uint256
) -> Bytes[types.MAX_REPORT_BYTES]:
    # The offset of `data` points past the array's own offset and count.
    offset: uint256 = 32 * 6
    words: DynArray[uint256, templates.CALL_WORDS] = templates.for_call(template)
    request.require_gas(allowance)
    return raw_call(
        request.account(),
        abi_encode(to, amount, allowance, offset, words, method_id=PERFORM),
        max_outsize=types.MAX_REPORT_BYTES,
    )


@internal
def make_resolved(
    to: uint256, amount: uint256, allowance: uint256
) -> Bytes[types.MAX_REPORT_BYTES]:
    request.require_gas(allowance + 20_000)
    return raw_call(
        request.account(),
        abi_encode(to, amount, allowance, resolvers.calldata, method_id=PERFORM),
        max_outsize=types.MAX_REPORT_BYTES,
    )
