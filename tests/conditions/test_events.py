"""The `event` key: what it compiles to, what is read back, and how a log is evaluated."""

import json
from dataclasses import replace

import pytest
from eth_abi import encode as abi_encode
from eth_utils import keccak

from piecework.automation.pausing import PAUSED_KEEPER, pause
from piecework.conditions import EventFilter, EventLog, Fault, NoLog, decode, describe, explain
from piecework.conditions.encoding.encoder import encode
from piecework.protocol.ids import ZERO_ADDRESS
from tests.conditions.jobs import (
    ACCOUNT,
    COMPANION,
    NOW,
    OTHER,
    OWNER,
    TOKEN,
    compiled,
    definition,
    error_of,
    reading,
    run,
    word,
)

TRANSFER = "Transfer(address indexed from, address indexed to, uint256 value)"
TOPIC = keccak(text="Transfer(address,address,uint256)")
FILTER = EventFilter(TOKEN.lower(), TOPIC, 3, ZERO_ADDRESS, COMPANION)
UPKEEP = f"""
duration: 1d
reward: 1
runs: 5
gas: 100000
upkeep: {{target: {OTHER}, check_data: 0xc0ffee}}
event: {{address: {TOKEN}, signature: "{TRANSFER}"}}
"""


def on(signature=TRANSFER, event=(), **keys):
    return {"event": {"address": TOKEN, "signature": signature, **dict(event)}, "runs": 9, **keys}


def transfer(value=5, **more):
    topics = (TOPIC, word(int(OWNER, 16)), word(int(ACCOUNT, 16)))
    return EventLog(TOKEN, topics, word(value), 99, NOW + 1)._replace(**more)


def chosen(job, log, *variables):
    return run(job, log=log, variables=[*variables, NOW]).choose()


def test_the_filter_is_read_from_the_definition_without_its_metadata():
    assert decode(compiled(on()).definition).event == FILTER
    assert definition(on(event={"signer": OTHER})).event == replace(FILTER, signer=OTHER)
    assert definition(on(event={"signer": "none"})).event == FILTER
    assert definition({}).event is None
    types = ["address", "bytes32", "uint256", "address"]
    assert FILTER.source == keccak(abi_encode(types, [TOKEN, TOPIC, 3, ZERO_ADDRESS]))


@pytest.mark.parametrize("offset", [64, 84, 116, 117, 137])
def test_a_record_that_the_reads_do_not_bear_out_is_ignored(offset):
    altered = bytearray(compiled(on()).definition)
    altered[offset] ^= 1

    assert decode(bytes(altered)).event is None


def test_metadata_cannot_name_another_event():
    made = compiled(on(when="event.value > 1"))
    lie = json.dumps(json.loads(made.metadata) | {"event": TRANSFER.replace("Transfer", "Mint")})
    decoded = decode(made.definition, lie.encode())

    assert decode(made.definition, made.metadata).metadata.event == TRANSFER
    assert (decoded.event, decoded.metadata.event) == (FILTER, "")
    assert describe(decoded)[0].text == "log.time > since and event.data_0 > 1"


@pytest.mark.parametrize(
    "signature",
    [
        f"event {TRANSFER};",
        "Transfer (index_topic_1 address from, index_topic_2 address to, uint value)",
        {
            "type": "event",
            "name": "Transfer",
            "anonymous": False,
            "inputs": [
                {"name": "from", "type": "address", "indexed": True},
                {"name": "to", "type": "address", "indexed": True},
                {"name": "value", "type": "uint256", "indexed": False},
            ],
        },
    ],
    ids=["solidity", "etherscan", "abi"],
)
def test_an_event_may_be_pasted(signature):
    assert compiled(on(signature)) == compiled(on())


def test_a_condition_is_shown_with_the_events_names_and_the_logs_values():
    when = "event.from == owner and event.value >= 7 and log.block < block"
    [condition] = explain(run(on(when=when), log=transfer(), variables=[NOW]))

    assert condition.text == f"log.time > since and {when}"
    assert [clause.holds for clause in condition.clauses] == [True, True, False, True]
    assert condition.clauses[2].values == {"event.value": "5"}


def test_parameters_are_found_among_topics_structs_and_dynamic_data():
    signature = (
        "E(bytes note, string indexed tag, (uint24 fee, bool in) key, uint8[2] pair, int24 tick)"
    )
    when = (
        f"event.key.fee == 3 and event.key.in and event.tick == -2 and event.tag == 0x{'07' * 32}"
    )
    types = ["bytes", "(uint24,bool)", "uint8[2]", "int24"]
    topics = (keccak(text="E(bytes,string,(uint24,bool),uint8[2],int24)"), b"\7" * 32)
    for tick, execution in [(-2, 0), (2, None)]:
        log = transfer(topics=topics, data=abi_encode(types, [b"hi", (3, True), [8, 9], tick]))
        assert chosen(on(signature, when=when), log) == execution


def test_every_execution_needs_a_log_from_after_the_job_began():
    calls = [{"to": OTHER, "data": "0x01"}]
    executions = [{"when": "event.value > 5", "calls": calls}, {"calls": calls}]
    job = f"{json.dumps(on(executions=executions, duration='1d', reward=1))}"

    assert [chosen(job, transfer(value)) for value in (6, 5)] == [0, 1]
    assert chosen(job, transfer(time=NOW)) is None
    with pytest.raises(NoLog, match="waits for a log"):
        chosen(job, None)
    for other in (transfer(address=OTHER), transfer(topics=(TOPIC,))):
        with pytest.raises(Fault, match=r"has no log\.time"):
            chosen(job, other)


def test_since_is_kept_by_an_update_unless_the_event_or_the_companion_changes():
    def key(job, **facts):
        return definition(job, **facts).variables[-1].key

    assert key(on()) == key(on(when="event.value > 1", vars={"since": {"start": 1}}))
    others = [on(event={"signer": OTHER}), on(event={"address": OTHER}), on("Paused()")]
    assert len({key(on()), key(on(), event_trigger=OTHER), *map(key, others)}) == 5


def test_keepers_are_a_test_of_the_companions_caller():
    job = on(keepers=[OWNER, OTHER], stop_when="now > 2e9")
    made = compiled(job).definition

    assert made[16:18] == bytes(2)
    assert decode(made).keepers == (OWNER, OTHER)
    assert encode(decode(made)) == made
    assert [chosen(job, transfer(keeper=k)) for k in (OWNER, OTHER, ACCOUNT)] == [0, 0, None]
    assert (decode(pause(made)).event, decode(pause(made)).keepers) == (FILTER, (PAUSED_KEEPER,))


def test_an_event_job_retries_unless_it_says_otherwise():
    failing = definition(on(on_failure="fail"))

    assert definition(on(keepers=OWNER)).retry
    assert definition(on(), previous=definition({"on_failure": "fail"})).retry
    assert not failing.retry
    assert not definition(on(), previous=failing).retry


def test_a_log_whose_update_cannot_be_computed_does_not_run():
    job = on(vars={"left": {"start": 5, "on_success": "left - event.value"}})

    assert chosen(job, transfer(5), 5) == 0
    with pytest.raises(Fault, match="`on_success` of left cannot be computed"):
        chosen(job, transfer(6), 5)


def test_an_event_job_is_never_compiled_without_its_guard():
    state = {"x": {"start": 0, "on_success": " + ".join([f"x // {2**255}"] * 45)}}
    large = {"runs": 9, "when": "true", "vars": state, "until": "x + x + x + x > 1"}
    unguarded = decode(compiled({"runs": 9, "when": "true"}).definition)

    assert "hold its guard" in compiled(large, previous=unguarded).warnings[0]
    assert "hold its guard" in error_of(on(**large), previous=unguarded).cause


def test_a_log_upkeep_is_asked_with_chainlinks_struct():
    log = transfer()
    log = log._replace(position=log.block << 64 | 3 << 32 | 2)
    index, tx_hash = 3 << 32 | 2, (log.block << 32 | 3).to_bytes(32)
    block_hash = log.block.to_bytes(32)
    struct = "(uint256,uint256,bytes32,uint256,bytes32,address,bytes32[],bytes)"
    fields = (index, log.time, tx_hash, log.block, block_hash, TOKEN, log.topics, log.data)
    arguments = abi_encode([struct, "bytes"], [fields, bytes.fromhex("c0ffee")])

    asked = run(UPKEEP, log=log).resolver_check()

    assert asked.data == keccak(text=f"checkLog({struct},bytes)")[:4] + arguments
    assert "fixed size" in error_of(UPKEEP.replace("uint256 value", "bytes value")).cause


def test_a_check_off_chain_lists_the_companion_and_tests_its_caller():
    made = compiled(UPKEEP + f"keepers: {OWNER}", resolver_off_chain=True).definition
    listed = int.from_bytes(made[16:18])

    assert made[listed : listed + 21] == b"\1" + bytes.fromhex(COMPANION[2:])
    assert decode(made).keepers == (OWNER,)
    assert "`keepers`" in error_of(UPKEEP, resolver_off_chain=True).cause


def test_variables_may_still_be_named_event_and_log():
    job = {"vars": {"event": "abc", "log": 1}, "when": "event.startswith('a') and log == 1"}

    assert run(job).choose() == 0


THROUGH_A_READ = {"held": reading(function="get(address)(uint256)", args=["=event.to"])}


@pytest.mark.parametrize(
    ("job", "path", "cause"),
    [
        (on(every="1h"), "every", "takes no `every`"),
        (on(cron="@daily"), "cron", "takes no `cron`"),
        (on(stop_when="log.time > 1"), "stop_when", "there is no log"),
        (on(stop_when="held > 1", vars=THROUGH_A_READ), "stop_when", "there is no log"),
        (on(vars={"x": {"start": "event.value"}}), "vars.x.start", "there is no log"),
        (on(vars={f"x{i}": {"start": 0} for i in range(16)}), "vars.x15", "More than 15"),
        (on(when="event.valeu > 1"), "when", "Did you mean `value`"),
        (on(when="event.time > 1"), "when", "Write `log.time`"),
        (on(when="log.value > 1"), "when", "written `event.NAME`"),
        ({"when": "event.value > 1"}, "when", "needs the job to have an `event`"),
        (on("E(string note)", when="event.note == 'a'"), "when", "only single words"),
        (on("E(uint8[32] all, bool ok)", when="event.ok"), "when", "past the first 32 words"),
        (on("E(bool a) anonymous"), "event.signature", "anonymous"),
        (on("E(bool a, bool a)"), "event.signature", "same name"),
        (on(f"E({','.join(['bool indexed'] * 4)})"), "event.signature", "at most 3"),
        (on("Transfer"), "event.signature", "is not an event"),
        (on(event={"signer": ZERO_ADDRESS}), "event.signer", "nobody"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_work_is_refused(job, path, cause):
    error = error_of(job)

    assert error.path == path
    assert cause in error.cause


def test_the_last_word_and_the_last_state_variable_are_within_the_limits():
    state = {f"x{i}": {"start": 0} for i in range(15)}

    assert definition(on("E(uint8[31] all, bool ok)", when="event.ok", vars=state)).event


def test_a_deployment_without_the_companion_says_so():
    assert "no `event_trigger` contract" in error_of(on(), event_trigger=None).cause
