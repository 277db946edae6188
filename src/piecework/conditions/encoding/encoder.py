"""The encoder of definitions."""

from piecework.conditions.definition import (
    MAX_DEFINITION,
    MAX_ESCROW,
    MAX_GAS,
    VERSION,
    CompiledCall,
    Definition,
    DefinitionTooLarge,
    Execution,
    Mode,
    Pick,
    Read,
    Resolver,
    Template,
    Variable,
)
from piecework.conditions.encoding.bytecode import assemble
from piecework.conditions.encoding.decoder import NO_HOP
from piecework.conditions.encoding.event_record import encode_record, header_keepers
from piecework.conditions.encoding.guards import with_guard
from piecework.conditions.program import Program, Term
from piecework.conditions.schedule import Schedule
from piecework.protocol.errors import InvalidInput
from piecework.protocol.ids import from_hex

_HEADER = 64
_GAS, _CHECK_GAS, _REWARDS = slice(8, 12), slice(12, 16), slice(32, 56)
_STOP_WHEN = slice(28, 30)
_NONE = bytes(2)


def encode(definition: Definition) -> bytes:
    d, parts = with_guard(definition), _Parts()
    flags = d.retry | d.off_chain << 1 | definition.guarded << 2 | bool(d.event) << 3
    parts.add(encode_record(d.event) if d.event else b"")
    header = b"".join(
        [
            bytes([VERSION, flags, d.max_failures, len(d.variables)]),
            *(number.to_bytes(4) for number in (d.runs, d.gas, d.check_gas)),
            parts.listed([from_hex(keeper) for keeper in header_keepers(d)]),
            parts.add(_schedule(d.schedule) if d.schedule else b""),
            parts.add(b"".join(map(parts.variable, d.variables))),
            parts.listed([parts.read(read) for read in d.reads]),
            parts.listed([parts.execution(execution) for execution in d.executions]),
            parts.term(d.until),
            parts.term(d.stop_when),
            parts.add(parts.resolver(d.resolver) if d.resolver else b""),
            d.reward_min.to_bytes(12) + d.reward_max.to_bytes(12) + d.at_basefee.to_bytes(8),
        ]
    )
    return header + parts.body


def stop_when_pointer(definition: bytes) -> int:
    """Return where an encoded definition's `stop_when` is, as the interpreter's `evaluate` asks."""
    return int.from_bytes(definition[_STOP_WHEN])


def with_reward(definition: bytes, least: int, most: int) -> bytes:
    """Return the encoded definition with its reward replaced."""
    if not 0 <= least <= most <= MAX_ESCROW:
        raise InvalidInput("The reward is too large, or its minimum is above its maximum.")
    rewards = least.to_bytes(12) + most.to_bytes(12)
    return definition[: _REWARDS.start] + rewards + definition[_REWARDS.stop :]


def with_most_gas(definition: bytes) -> bytes:
    """Return the same program with all the gas for its calls that a run has room for."""
    most = MAX_GAS - int.from_bytes(definition[_CHECK_GAS])
    return definition[: _GAS.start] + most.to_bytes(4) + definition[_GAS.stop :]


def with_new_hash(definition: bytes) -> bytes:
    """Return the same program as other bytes: its checks get one more gas, if there is room."""
    gas, check_gas = (int.from_bytes(definition[each]) for each in (_GAS, _CHECK_GAS))
    check_gas += gas + check_gas < MAX_GAS
    return definition[: _CHECK_GAS.start] + check_gas.to_bytes(4) + definition[_CHECK_GAS.stop :]


class _Parts:
    """The body that follows the header. Adding a part returns its pointer."""

    def __init__(self) -> None:
        self.body = b""

    def add(self, part: bytes) -> bytes:
        pointer = _HEADER + len(self.body)
        if pointer + len(part) > MAX_DEFINITION:
            raise DefinitionTooLarge
        self.body += part
        return pointer.to_bytes(2) if part else _NONE

    def listed(self, entries: list[bytes]) -> bytes:
        return self.add(bytes([len(entries)]) + b"".join(entries)) if entries else _NONE

    def program(self, program: Program) -> bytes:
        try:
            return self.add(assemble(program))
        except OverflowError:  # a branch too long to skip
            raise DefinitionTooLarge from None

    def term(self, term: Term | None) -> bytes:
        return self.program((term,)) if term else _NONE

    def template(self, template: Template) -> bytes:
        holes = b"".join(hole.to_bytes(2) for hole in template.holes)
        size = len(template.data).to_bytes(2)
        return self.add(size + template.data + bytes([len(template.holes)]) + holes)

    def variable(self, variable: Variable) -> bytes:
        programs = (variable.start, variable.on_success, variable.on_error)
        return variable.key + b"".join(map(self.term, programs))

    def read(self, read: Read) -> bytes:
        if read.mode is Mode.OUTSIDE:
            source = _NONE + self.add(from_hex(read.signer) + read.max_age.to_bytes(4))
        elif read.mode is Mode.BALANCE:
            source = self.program(read.program) + _NONE
        else:
            source = self.program(read.program) + self.template(read.template)
        return bytes([read.mode, read.fresh]) + read.gas.to_bytes(4) + source + _pick(read.pick)

    def execution(self, execution: Execution) -> bytes:
        calls = self.listed([self.call(call) for call in execution.calls])
        return self.term(execution.when) + execution.preload.to_bytes(4) + calls

    def call(self, call: CompiledCall) -> bytes:
        source = self.program(call.program) + self.template(call.template)
        return source + _pick(call.pick) + self.term(call.expect)

    def resolver(self, resolver: Resolver) -> bytes:
        source = self.program(resolver.program) + self.template(resolver.template)
        return bytes([resolver.kind]) + resolver.gas.to_bytes(4) + source


def _pick(pick: Pick) -> bytes:
    return bytes([pick.shape, *(*pick.hops, NO_HOP, NO_HOP)[:2], pick.word])


def _schedule(schedule: Schedule) -> bytes:
    cron = schedule.cron
    kind = 2 if cron else 1 if schedule.every else 0
    fields = [(kind, 1), (schedule.start, 5), (schedule.every, 4), (schedule.window, 4)]
    if cron:
        fields += [(cron.minutes, 8), (cron.hours, 4), (cron.days, 4), (cron.months, 2)]
        fields += [(cron.weekdays, 1), (cron.either_day | cron.fixed_time << 1, 1)]
        fields += [(len(schedule.offsets), 1)]
        for since, offset in schedule.offsets:
            fields += [(since, 5), (offset % 2**32, 4)]
    return b"".join(number.to_bytes(size) for number, size in fields)
