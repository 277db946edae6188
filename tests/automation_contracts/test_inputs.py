"""What a keeper brings or a resolver answers, and what the contracts accept of it."""

import boa
import eth_abi
import pytest
from eth_utils import keccak

from piecework.keys.wallet import Wallet
from tests.automation_contracts.world import (
    KEEPER,
    PAYEE,
    RIVAL,
    call,
    helper,
    patched,
    placed,
    pointer,
)
from tests.contracts.evm import now, refused, selector
from tests.contracts.signing import SPOILERS, Key, separator

SIGNER = Key("signer")
ECRECOVER = f"0x{1:040x}"
OUTSIDE_VALUE = (
    "OutsideValue(uint256 id,uint256 revision,uint256 read,uint256 run,"
    "uint256 signedAt,bytes value)"
)


def outside(kind="uint"):
    return {
        "url": "https://example.com/p",
        "path": "p",
        "type": kind,
        "signer": SIGNER.address,
        "max_age": "60s",
    }


def record(index, body):
    return bytes([index]) + len(body).to_bytes(2) + body


def signed(world, job, value, key=SIGNER, spoil=bytes, **changes):
    fields = {"id": job, "revision": 1, "read": 0, "run": 0, "at": now()} | changes
    value = value.to_bytes(32) if isinstance(value, int) else value
    words = b"".join(number.to_bytes(32) for number in fields.values())
    struct = keccak(keccak(text=OUTSIDE_VALUE) + words + keccak(value))
    domain = separator("piecework Automations", world.interpreter.address)
    sig = spoil(Wallet(key.secret).sign(keccak(b"\x19\x01" + domain + struct)))
    return record(0, fields["at"].to_bytes(8) + sig + value)


def using(world, kind="uint", **job):
    job.setdefault("calls", [call(world.counter, "add(uint256)", "=x")])
    return world.create(vars={"x": outside(kind)}, **job)


@pytest.mark.parametrize(("age", "accepted"), [(-61, False), (-60, True), (60, True), (61, False)])
def test_an_outside_value_is_good_for_its_max_age(world, age, accepted):
    job = using(world)
    inputs = record(9, b"unused") + signed(world, job, 7, at=now() - age)
    if accepted:
        world.execute(job, inputs=inputs)
        assert world.counter.count() == 7
    else:
        with refused("InputRefused"):
            world.execute(job, inputs=inputs)


@pytest.mark.parametrize(
    "change",
    [
        {"id": 2},
        {"revision": 2},
        {"read": 1},
        {"run": 1},
        {"key": Key("forger")},
        {"spoil": SPOILERS["high s"]},
        {"spoil": SPOILERS["zeros"]},
    ],
    ids=["job", "revision", "read", "run", "signer", "high s", "zeros"],
)
def test_an_outside_value_is_signed_for_one_job_variable_and_run(world, change):
    job = using(world)
    with refused("InputRefused"):
        world.execute(job, inputs=signed(world, job, 7, **change))


def test_an_outside_value_must_be_whole_and_of_its_type(world):
    job = using(world, "bool", when="x", calls=[world.increment])
    good = signed(world, job, 1)
    for inputs in (
        b"",
        good[:-1],
        record(0, b"short"),
        signed(world, job, 2),
        signed(world, job, b"\1"),
    ):
        with refused("InputRefused"):
            world.execute(job, inputs=inputs)
    assert world.execute(job, inputs=good)


def test_an_outside_number_is_any_word_and_exactly_one(world):
    job = using(world)
    with refused("InputRefused"):
        world.execute(job, inputs=signed(world, job, bytes(33)))
    world.execute(job, inputs=signed(world, job, 2**256 - 1))
    assert world.counter.count() == 2**256 - 1


@pytest.mark.parametrize("size", [0, 512])
def test_an_outside_string_has_up_to_512_bytes(world, size):
    job = using(world, "string", when="x != 'a'", calls=[world.increment])
    with refused("InputRefused"):
        world.execute(job, inputs=signed(world, job, b"." * 513))
    assert world.execute(job, inputs=signed(world, job, b"." * size))


def test_an_outside_value_is_verified_once_even_if_it_is_marked_fresh(world):
    adding = call(world.counter, "add(uint256)", "=x")
    terms = world.terms(vars={"x": outside()}, calls=[adding, adding])
    fresh = patched(terms.definition, pointer(terms.definition, 22) + 2, b"\1")
    job = world.create(terms._replace(definition=fresh))
    world.execute(job, inputs=signed(world, job, 7))
    assert (world.registry.calls_to(ECRECOVER), world.counter.count()) == (1, 14)


def test_a_signer_whose_account_gains_code_still_signs(world):
    job = using(world)
    boa.env.set_code(SIGNER.address, bytes.fromhex("ef0100" + world.hostile.address[2:]))
    assert world.execute(job, inputs=signed(world, job, 7))


def test_an_outside_value_can_be_a_string(world):
    job = using(world, "string", when="x.endswith('open')", calls=[world.increment])
    assert world.execute(job, inputs=signed(world, job, b"." * 500 + b"open"))


def test_a_keeper_cannot_end_a_job_by_leaving_out_what_its_update_needs(world):
    variables = {"x": outside(), "last": {"start": 0, "on_success": "x"}}
    job = world.create(runs=9, every="1s", vars=variables)
    with refused("InputRefused"):
        world.execute(job)
    world.execute(job, inputs=signed(world, job, 7))
    assert (world.variables(job), world.ending()) == ([7], None)


@pytest.mark.parametrize("size", [0, 33, 4_000])
def test_an_upkeep_is_checked_on_chain_and_performed_with_its_own_answer(world, size):
    upkeep, data = helper("Upkeep"), b"\xab" * size
    job = world.create(
        upkeep={"target": upkeep.address, "check_data": "0x" + data.hex()}, gas=4_000_000
    )
    with refused("ConditionFalse"):
        world.run(job)

    upkeep.setNeeded(True)
    assert world.run(job, inputs=record(255, b"the keeper's"))
    assert (upkeep.checks(), upkeep.lastData()) == (1, data)
    assert upkeep.lastCaller() == world.row(job).account


def test_an_upkeep_that_can_only_be_simulated_takes_its_data_from_a_named_keeper(world):
    upkeep = helper("SimulatedUpkeep")
    upkeep.setNeeded(True)
    job = {"upkeep": {"target": upkeep.address}, "gas": 500_000}
    with refused("CheckFailed"):
        world.run(world.create(**job))

    named = world.create(world.terms({"resolver_off_chain": True}, keepers=[KEEPER], **job))
    with refused("NotAKeeper"):
        world.run(named, inputs=record(255, b"data"), sender=RIVAL)
    for inputs in (b"", record(255, bytes(4_001))):
        with refused("InputRefused"):
            world.run(named, inputs=inputs)
    assert world.run(named, inputs=record(255, b"data"))
    assert upkeep.lastData() == b"data"


def gelato(world, checker, keepers=None):
    resolver = {
        "checker": checker,
        "function": "checker(uint256)",
        "args": [5],
        "target": world.counter.address,
    }
    facts = {"resolver_selector": selector("add(uint256)"), "resolver_off_chain": bool(keepers)}
    named = {"keepers": keepers} if keepers else {}
    return world.create(world.terms(facts, resolver=resolver, runs=9, gas=500_000, **named))


def test_a_resolver_chooses_the_calldata_but_not_the_function(world):
    resolver = helper("Resolver", world.counter.address)
    job = gelato(world, resolver.address)
    resolver.setSelector(selector("setBroken(bool)"))
    with refused("WrongSelector"):
        world.run(job)

    resolver.setSelector(selector("add(uint256)"))
    world.run(job)
    assert world.counter.count() == 5
    with refused("ConditionFalse"):
        world.run(job)


def test_nor_does_a_keeper_who_brings_the_calldata(world):
    job = gelato(world, PAYEE, [KEEPER])
    for data in (b"", world.counter.calldata("increment")):
        with refused("WrongSelector"):
            world.run(job, inputs=record(255, data))
    assert world.run(job, inputs=record(255, world.counter.calldata("add", 2)))


def test_a_keeper_may_bring_4_000_bytes(world):
    data = world.counter.calldata("add", 2).ljust(4_000, b"\0")
    assert world.run(gelato(world, PAYEE, [KEEPER]), inputs=record(255, data))


def test_what_a_check_reverts_with_is_not_its_answer(world):
    answer = eth_abi.encode(["bool", "bytes"], [True, world.counter.calldata("add", 2)])

    def checker(last_opcode):
        return placed(f"60{len(answer):02x}80600a5f395f{last_opcode}00" + answer.hex())

    with refused("CheckFailed"):
        world.run(gelato(world, checker("fd")))
    assert world.run(gelato(world, checker("f3")))


@pytest.mark.parametrize(
    "words", [(), (1, 64), (2, 64, 0), (1, 2**256 - 1, 0), (1, 64, 1), (1, 64, 2**256 - 1)]
)
def test_a_malformed_answer_is_a_failed_check(world, words):
    answer = b"".join(word.to_bytes(32) for word in words)
    # Returns what follows its own 10 bytes.
    checker = placed(f"60{len(answer):02x}80600a5f395ff300" + answer.hex())
    with refused("CheckFailed"):
        world.run(gelato(world, checker))
