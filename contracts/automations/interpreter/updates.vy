# pragma version 0.4.3
"""
@title Updates
@notice The state variables: their first values, and what a run makes of them and of `until`.
"""

from ...shared import errors
from .. import header
from .. import types
from . import machine
from . import request

uses: machine


struct Prospect:
    ending: uint256
    variables: DynArray[uint256, types.MAX_VARIABLES]


# Each program's distance in bits from the low end of a variable's first word.
START: constant(uint256) = 176
ON_SUCCESS: constant(uint256) = 160
ON_ERROR: constant(uint256) = 144


@internal
def start(first: uint256, kept: uint256) -> DynArray[uint256, types.MAX_VARIABLES]:
    """
    @notice Run `start` for each variable whose bit is not in `kept`. Each sees those before it.
    """
    values: DynArray[uint256, types.MAX_VARIABLES] = []
    count: uint256 = (first >> header.VARIABLE_COUNT) & header.BYTE
    for i: uint256 in range(count, bound=types.MAX_VARIABLES):
        if (kept >> i) & 1 == 0:
            machine.variables[i] = machine.require_value(self.program(first, i, START))
        values.append(machine.variables[i])
    return values


@internal
def foresee(first: uint256, which: uint256) -> Prospect:
    """
    @notice The ending and the variables if the run goes one way. The machine is left as it was.
    @param which ON_SUCCESS or ON_ERROR.
    """
    prospect: Prospect = empty(Prospect)
    result: machine.Result = empty(machine.Result)

    old: DynArray[uint256, types.MAX_VARIABLES] = []
    count: uint256 = (first >> header.VARIABLE_COUNT) & header.BYTE
    for i: uint256 in range(count, bound=types.MAX_VARIABLES):
        result.last = machine.variables[i]
        old.append(result.last)
        program: uint256 = self.program(first, i, which)
        if program != 0 and result.fault == errors.OK:
            result = machine.run(program, machine.FOR_VALUE)
        prospect.variables.append(result.last)

    until: uint256 = (first >> header.UNTIL) & header.POINTER
    if until != 0 and result.fault == errors.OK:
        self.swap_in(prospect.variables)
        result = machine.run(until, machine.FOR_VALUE)
        self.swap_in(old)
        if result.last != 0:
            prospect.ending = types.UNTIL_HOLDS
    if result.fault != errors.OK:
        return Prospect(ending=types.UNCOMPUTABLE, variables=old)
    return prospect


@internal
def swap_in(values: DynArray[uint256, types.MAX_VARIABLES]):
    """
    @notice Go from before the run to after it, or back.
    """
    machine.state ^= machine.AFTER_RUN
    for i: uint256 in range(len(values), bound=types.MAX_VARIABLES):
        machine.variables[i] = values[i]


@internal
@view
def program(first: uint256, index: uint256, which: uint256) -> uint256:
    table: uint256 = (first >> header.VARIABLES) & header.POINTER
    return (request.fetch(table + header.VARIABLE_SIZE * index) >> which) & header.POINTER
