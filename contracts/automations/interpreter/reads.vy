# pragma version 0.4.3
"""
@title Reads
@notice What a job learns from the chain. A read gets exactly its gas, and leaves no trace.
@dev An entry is mode 1, fresh 1, gas 4, program 2, template 2 and pick 4 bytes. It is handled as
     one number, and each constant below is a field's distance in bits from its low end.
"""

from .. import header
from .. import types
from . import picks
from . import request
from . import templates

uses: picks
uses: templates

MAX_READS: constant(uint256) = 32

MODE: constant(uint256) = 104
GAS: constant(uint256) = 64
PROGRAM: constant(uint256) = 48
TEMPLATE: constant(uint256) = 32
FRESH: constant(uint256) = 255 << 96

STATIC: constant(uint256) = 0
SIMULATED: constant(uint256) = 1
BALANCE: constant(uint256) = 2
OUTSIDE: constant(uint256) = 3


@internal
@view
def entry(table: uint256, index: uint256) -> uint256:
    return request.fetch(unsafe_add(table, unsafe_add(unsafe_mul(index, 14), 1))) >> 144


@internal
def take(read: uint256, target: address) -> (bool, uint256):
    if read >> MODE == BALANCE:
        return True, target.balance

    data: Bytes[types.MAX_READ_BYTES] = templates.if_plain((read >> TEMPLATE) & header.POINTER)
    if len(data) == 0:
        data = templates.for_read((read >> TEMPLATE) & header.POINTER)
    limit: uint256 = (read >> GAS) & header.COUNT
    request.require_gas(limit)

    ok: bool = False
    answer: Bytes[types.MAX_REPORT_BYTES] = b""
    if read >> MODE == STATIC:
        ok, answer = raw_call(
            target,
            data,
            max_outsize=types.MAX_ANSWER_BYTES,
            gas=limit,
            is_static_call=True,
            revert_on_failure=False,
        )
        if ok:
            return picks.pick(read & header.COUNT, answer, 0)
    else:
        ok, answer = raw_call(
            request.account(),
            abi_encode(target, limit, data, method_id=method_id("simulate(address,uint256,bytes)")),
            max_outsize=1 + types.MAX_ANSWER_BYTES,
            revert_on_failure=False,
        )
        if len(answer) != 0 and slice(answer, 0, 1) == x"01":
            return picks.pick(read & header.COUNT, answer, 1)
    return False, 0
