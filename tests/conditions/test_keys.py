"""What each key means, and how it is rejected."""

import eth_abi
import pytest

from piecework.conditions import (
    Mode,
    ResolverKind,
    SealedOrder,
    decode,
    encode_call,
    parse_path,
    read_job,
    with_reward,
)
from piecework.conditions.compute_calls import posted_jobs, posted_locations, posted_orders
from piecework.conditions.definition import MAX_GAS
from piecework.conditions.language.signatures import parse_function
from piecework.protocol.errors import InvalidInput
from piecework.protocol.ids import cid_of, job_id_of, keccak
from piecework.protocol.jobs import Order
from tests.conditions.jobs import (
    ACCOUNT,
    NOW,
    OTHER,
    OWNER,
    TOKEN,
    WALLET,
    Always,
    compiled,
    definition,
    error_of,
    file,
    reading,
    run,
    start_values,
    word,
)

CALL = {"to": OTHER, "function": "poke()"}
OUTSIDE = {"url": "https://a.example/p", "path": "a", "type": "int", "signer": WALLET}
OUTSIDE |= {"max_age": "1m"}
COMPUTE = {"compute": {"model": "chat", "input": "hello"}}
FUND = {"token": TOKEN, "amount": 1}
GELATO = {"checker": OTHER, "function": "checker(uint256)", "args": [5], "target": WALLET}


def call(function, *args, **more):
    return {"calls": [{"to": OTHER, "function": function, "args": args, **more}]}


def var(**keys):
    return {"vars": {"x": keys}}


def addresses(count):
    return [f"0x{n:040x}" for n in range(1, count + 1)]


REJECTED = [
    ({"duration": None}, "", "`duration` is missing"),
    ({"duration": 30}, "duration", "not a duration"),
    ({"duration": "1M"}, "duration", "not a duration"),
    ({"duration": "0s"}, "duration", "from 1s"),
    ({"duration": "3661d"}, "duration", "limit of 3660d"),
    ({"reward": "0,05"}, "reward", "not a number"),
    ({"reward": "-1"}, "reward", "not an amount"),
    ({"reward": 0}, "reward", "more than 0"),
    ({"reward": "0.0000001"}, "reward", "6 decimal places"),
    ({"reward": "1e30"}, "reward", "too large"),
    ({"reward": "1e999999999"}, "reward", "256 bits"),
    ({"reward": {"min": 2, "max": 1, "at_basefee": 1}}, "reward.max", "less than `min`"),
    ({"reward": {"min": 1, "max": 2}}, "reward", "`at_basefee` is missing"),
    ({"reward": {"min": 1, "max": 2, "at_basefee": "0.5"}}, "reward.at_basefee", "gwei"),
    ({"reward": "1e20", "runs": 10**9, "when": True}, "runs", "more than a job can escrow"),
    ({"runs": 0}, "runs", "out of range"),
    ({"runs": "forever"}, "runs", "`unlimited`"),
    ({"runs": 2}, "runs", "needs `every`, `cron` or a condition"),
    ({"runs": "unlimited", "every": "1h"}, "runs", "needs a `budget`"),
    ({"runs": "unlimited", "every": "1h", "budget": "0.049"}, "budget", "even one run"),
    ({"budget": 1}, "budget", "goes with `runs: unlimited`"),
    ({"every": "1h", "cron": "* * * * *"}, "cron", "not both"),
    ({"cron": "0 9 * *"}, "cron", "not five fields"),
    ({"cron": "61 * * * *"}, "cron", "Bad minute"),
    ({"cron": "0 0 30 2 *"}, "cron", "Bad day-of-month"),
    ({"cron": "0 0 L * *"}, "cron", "no L"),
    ({"timezone": "Europe/Berln"}, "timezone", "`Europe/Berlin`?"),
    ({"timezone": "../../etc/localtime"}, "timezone", "not a time zone"),
    ({"start": "01/02/2027"}, "start", "not a date"),
    ({"start": 20270201}, "start", "out of range"),
    ({"start": "2027-03-28T02:30", "timezone": "Europe/Berlin"}, "start", "clocks change"),
    ({"window": "1h"}, "window", "needs a due time"),
    ({"fund": [FUND, FUND]}, "fund[1]", "funded twice"),
    ({"fund": [FUND | {"token": "USDC"}]}, "fund[0].token", "address or `native`"),
    ({"fund": [FUND | {"amount": "1.0000001"}]}, "fund[0].amount", "6 decimal places"),
    ({"on_failure": "ignore"}, "on_failure", "`fail` or `retry`"),
    ({"max_failures": 256}, "max_failures", "1 and 255"),
    ({"keepers": []}, "keepers", "leave the key out"),
    ({"keepers": ["0x" + "00" * 20]}, "keepers[0]", "nobody"),
    ({"gas": MAX_GAS}, "gas", "limited to 13,000,000 gas"),
    ({"name": ["a"]}, "name", "not a list"),
    ({"description": "x" * 8_200}, "description", "size limit"),
    ({"calls": None}, "", "does nothing"),
    ({"calls": []}, "calls", "at least one call"),
    ({"calls": CALL}, "calls", "Expected a list"),
    ({"executions": []}, "executions", "not both"),
    ({"calls": None, "when": True, "executions": [{"calls": [CALL]}]}, "when", "its own `when`"),
    ({"calls": [{"to": OTHER}]}, "calls[0]", "needs `function` or `data`"),
    ({"calls": [{"to": OTHER, "data": "0x123"}]}, "calls[0].data", "pairs of hex digits"),
    ({"calls": [{"to": OTHER, "data": "0x", "args": []}]}, "calls[0].args", "needs a `function`"),
    (call("f()", data="0x"), "calls[0].data", "not both"),
    (call("f()", value="0.5"), "calls[0].value", "not a whole number"),
    (call("f"), "calls[0].function", "not a function"),
    (call("f(uint25)", 1), "calls[0].function", "`uint256`?"),
    (call("f(address uint256)", 1), "calls[0].function", "comma is missing"),
    (call("f(uint" + "[]" * 9 + ")", []), "calls[0].function", "nested more than 8"),
    (call("f(uint256)"), "calls[0].args", "takes 1 value, not 0"),
    (call("f(uint256[2])", [1]), "calls[0].args[0]", "takes 2 values, not 1"),
    (call("f(int8)", -129), "calls[0].args[0]", "-128 and 127"),
    (call("f(uint8)", "=255 + 1"), "calls[0].args[0]", "0 and 255"),
    (call("f(bool)", 1), "calls[0].args[0]", "true or false"),
    (call("f(bytes4)", "0x12"), "calls[0].args[0]", "4 bytes"),
    (call("f(address)", "owner"), "calls[0].args[0]", "write =owner"),
    (call("f(address)", "=now"), "calls[0].args[0]", "Expected an address, not a uint"),
    (call("f(uint256)", "=now / 2"), "calls[0].args[0]", "floor()"),
    (call("f(bytes)", "=now"), "calls[0].args[0]", "single word"),
    (call("f(uint256[])", "=now"), "calls[0].args[0]", "single word"),
    (call("f(string)", "x" * 4_100), "calls[0].args[0]", "4,096 bytes"),
    (call("f(uint256[])", ["=now"] * 63), "calls[0]", "64 values at once"),
    ({"calls": call("f(string)", "x" * 3_000)["calls"] * 3}, "calls", "8,192 bytes"),
    (call("f()", save="x"), "calls[0].function", "Say what the function returns"),
    (call("f()(string)", save="x"), "calls[0].function", "not a string"),
    (call("f()(uint256)", save="now"), "calls[0].save", "already means something"),
    (call("f()(uint256)", save="x") | var(start=0), "calls[0].save", "already a variable"),
    (call("f(uint256)(uint256)", "=x", save="x"), "calls[0].args[0]", "Unknown name 'x'"),
    (call("f()(uint256)", save="x") | {"until": "x > 1"}, "until", "Unknown name 'x'"),
    (call("f()(uint256)", field=0), "calls[0].field", "for `save` or `expect`"),
    ({"vars": {"my-var": 1}}, "vars.'my-var'", "not a name"),
    ({"vars": {"x": [1]}}, "vars.x", "not a list"),
    ({"vars": {"x": 2**256}}, "vars.x", "does not fit"),
    ({"vars": {"x": WALLET.replace("C5", "c5")}}, "vars.x", "wrong checksum"),
    ({"vars": {"a": "=b", "b": "=a"}}, "vars.b", "a uses b uses a"),
    (var(), "vars.x", "`read`, `start` or `url`"),
    (var(start=0, on_sucess=1), "vars.x.on_sucess", "`on_success`?"),
    (var(on_success=1), "vars.x", "`start` is missing"),
    (var(start=0, on_error="owner"), "vars.x.on_error", "Expected a uint, not an address"),
    (var(start="now", on_success="-1"), "vars.x.on_success", "does not fit in a uint"),
    ({"vars": {"o": OUTSIDE, "x": {"start": "o"}}}, "vars.x.start", "no outside value"),
    (var(**reading(function="f(string)(bool)", args="x" * 929)), "vars.x", "1,024 bytes"),
    (var(**reading("")), "vars.x.function", "Say what the function returns"),
    (var(**reading("bool,bool")), "vars.x.function", "Pick one value with `field`"),
    (var(**reading("bool a,bool b", field=2)), "vars.x.field", "from 0 to 1"),
    (var(**reading("bytes")), "vars.x.function", "A result is a number"),
    (var(**reading("uint256[40]", field=32)), "vars.x.field", "out of reach"),
    (var(**reading("uint256[],string", field="0.1")), "vars.x.field", "end the result"),
    (var(**reading(fresh="maybe")), "vars.x.fresh", "true or false"),
    (var(**OUTSIDE | {"url": "file:///etc/passwd"}), "vars.x.url", "http or https"),
    (var(**OUTSIDE | {"url": "https://me:secret@a.example"}), "vars.x.url", "published on chain"),
    (var(**OUTSIDE | {"path": "a[*]"}), "vars.x.path", "not a path"),
    (var(**OUTSIDE | {"type": "float"}), "vars.x.type", "not one of the types"),
    (var(**OUTSIDE | {"max_age": 2**32}), "vars.x.max_age", "limit of 3660d"),
    ({"calls": None, "upkeep": {"target": OTHER}}, "upkeep", "must state `gas`"),
    ({"calls": None, "resolver": GELATO}, "resolver", "`selector: "),
    ({"calls": [COMPUTE]}, "calls[0].compute", "paid from `fund`"),
    ({"calls": [COMPUTE], "fund": FUND, "runs": 2, "when": True}, "calls[0].compute", "recur"),
]


@pytest.mark.parametrize(
    ("keys", "path", "cause"), REJECTED, ids=[f"{p}: {c}" for _, p, c in REJECTED]
)
def test_a_wrong_value_is_rejected_with_its_place_and_cause(keys, path, cause):
    error = error_of(keys)

    assert (error.path, cause in error.cause) == (path, True), error


@pytest.mark.parametrize("key", ["when", "keepers", "until", "stop_when", "gas", "every", "runs"])
def test_a_key_that_restricts_a_job_is_never_dropped_for_being_empty(key):
    assert "value is missing" in error_of(file(f"{key}:")).cause


@pytest.mark.parametrize(
    ("most", "keys"),
    [
        (64, lambda n: {"calls": [CALL] * n}),
        (16, lambda n: {"calls": None, "executions": [{"calls": [CALL]}] * n}),
        (32, lambda n: {"vars": {f"v{i}": reading() for i in range(n)}}),
        (32, lambda n: {"when": " and ".join(f"balance({a}) > 0" for a in addresses(n))}),
        (16, lambda n: {"vars": {f"v{i}": {"start": 0} for i in range(n)}}),
        (128, lambda n: {"vars": {f"v{i}": i for i in range(n)}}),
        (32, lambda n: {"keepers": addresses(n)}),
        (8, lambda n: {"sweep": addresses(n)}),
    ],
    ids=["calls", "executions", "reads", "balances", "state", "variables", "keepers", "tokens"],
)
def test_each_count_has_a_limit(most, keys):
    definition(keys(most))

    assert str(most) in error_of(keys(most + 1)).cause


def test_every_read_can_be_used_at_once_with_the_default_gas():
    names = [f"v{i}" for i in range(32)]
    job = definition(
        {"vars": dict.fromkeys(names, reading()), "when": f"max({','.join(names)}) > 0"}
    )

    assert job.gas == 500_000


def test_money_is_in_whole_tokens_of_each_tokens_own_decimals():
    fund = [{"token": OTHER, "amount": "0.1"}, {"native": "1.000000000000000001"}]
    keys = {"fund": fund, "sweep": [WALLET, OTHER], "runs": "unlimited", "budget": 2, "when": True}
    made = compiled(keys, token_decimals={OTHER: 18})

    assert dict(made.funds) == {OTHER: 10**17, WALLET.lower(): 0}
    assert (made.native, made.budget, made.escrow) == (10**18 + 1, 2_000_000, 2_000_000)


def test_a_reward_rises_with_the_base_fee_and_its_maximum_is_escrowed():
    keys = {"reward": {"min": 1, "max": 3, "at_basefee": "0.5 gwei"}, "runs": 2, "when": True}
    made = compiled(keys)
    fees = [0, 5 * 10**8, 10**9, 10**12]

    assert [definition(keys).reward_at(fee) / 10**6 for fee in fees] == [1, 1, 2, 3]
    assert made.escrow == 6_000_000
    raised = with_reward(made.definition, 2_000_000, 4_000_000)
    assert raised == compiled(keys | {"reward": keys["reward"] | {"min": 2, "max": 4}}).definition


def test_the_default_gas_is_three_estimates_between_its_floor_and_what_fits():
    gas = [definition({}, estimate=estimate) for estimate in (100_000, 200_000, 9_000_000)]

    assert [job.gas for job in gas[:2]] == [500_000, 600_000]
    assert MAX_GAS - 20 < gas[2].gas + gas[2].check_gas <= MAX_GAS
    assert definition({"gas": 90_000}, estimate=200_000).gas == 90_000
    assert "limited to" in error_of({}, estimate=12_900_000).cause


def test_the_policy_keys_reach_the_definition():
    job = definition({"on_failure": "retry", "max_failures": 7, "keepers": WALLET})

    assert (job.retry, job.max_failures, job.keepers) == (True, 7, (WALLET.lower(),))
    assert not definition({"on_failure": "fail"}).retry


@pytest.mark.parametrize(("keys", "retry"), [({}, True), ({"keepers": WALLET}, False)])
def test_a_job_retries_by_default_unless_it_names_its_keepers(keys, retry):
    assert definition(keys).retry is retry


@pytest.mark.parametrize("keepers", [None, WALLET])
@pytest.mark.parametrize(("had", "other"), [("fail", "retry"), ("retry", "fail")])
def test_an_update_keeps_on_failure_until_the_file_states_another(had, other, keepers):
    previous = definition({"on_failure": had})
    keys = {"keepers": keepers}

    assert definition(keys, previous=previous).retry is previous.retry
    assert definition(keys | {"on_failure": other}, previous=previous).retry is not previous.retry


def test_a_schedule_with_no_runs_gets_a_warning():
    assert compiled(file("every: 1h")).warnings == (
        "line 1, every: The job runs only once, because it has no `runs`.",
    )


def test_arguments_are_encoded_as_the_abi_says_with_computed_words_at_any_depth():
    types = ["(address,int24,string)[]", "bytes", "uint8[2][]", "bytes2", "bool", "string"]
    inner = {"function": "g(uint,bytes)", "args": ["=now + 1", {"function": "h(address)"}]}
    inner["args"][1]["args"] = ["=owner"]
    rows = [["=account", "=-int(block)", "é" * 40], [WALLET, -1, ""]]
    args = (rows, inner, [[1, "=block"]], "0xbeef", "=now > 0", '="=a"')
    keys = call(f"f({','.join(types)})", *args, value="=now * 2", to="=owner")

    h = keccak(b"h(address)")[:4] + word(int(OWNER, 16))
    g = keccak(b"g(uint256,bytes)")[:4] + eth_abi.encode(["uint256", "bytes"], [NOW + 1, h])
    values = [[(ACCOUNT, -100, "é" * 40), (WALLET, -1, "")], g, [[1, 100]], b"\xbe\xef", True, "=a"]
    data = keccak(f"f({','.join(types)})".encode())[:4] + eth_abi.encode(types, values)
    assert run(keys).calls(0) == [(OWNER, 2 * NOW, data)]


@pytest.mark.parametrize(
    ("returns", "field", "returned"),
    [
        ("uint80,int256 answer,uint256", "answer", [1, 7, 3]),
        ("uint256[2],string,uint256", 2, [[1, 2], "a", 7]),
        ("(uint160 price,int24 tick)", "tick", [(1, 7)]),
        ("(string,uint256)", 1, [("a", 7)]),
        ("uint256[]", 2, [[1, 2, 7]]),
        ("bool,(string,(bytes,uint256 n) b) a", "a.b.n", [True, ("a", (b"b", 7))]),
        ("(uint256,uint256)[]", "1.0", [[(1, 2), (7, 4)]]),
    ],
)
def test_a_field_picks_by_index_or_name(returns, field, returned):
    types = [str(member) for member in parse_function(f"f()({returns})").outputs.members]
    keys = var(**reading(returns, field=field))

    assert run(keys, Always(eth_abi.encode(types, returned))).read(0) == 7


def test_state_takes_the_type_that_its_updates_need():
    variables = {
        "count": {"start": 0, "on_success": "count + 1"},
        "older": {"start": 0, "on_success": "last"},
        "last": {"start": 0, "on_success": "price"},
        "mean": {"start": 0, "on_success": "(mean + last) / 2"},
        "phase": {"start": "idle", "on_error": '"broken"'},
        "price": reading("int256"),
    }
    job = definition({"vars": variables})

    assert " ".join(variable.type for variable in job.variables) == "uint int int decimal string"
    assert job.variables[2].key == keccak(b"last:int")[:8]


def test_a_start_may_use_reads_and_state_that_is_defined_below_it():
    variables = {"b": {"start": "a + x"}, "a": {"start": "now"}, "x": reading()}

    assert start_values(run({"vars": variables}, Always(word(5)))) == [NOW, NOW + 5]


def test_an_outside_value_carries_its_source_and_is_left_out_when_unused():
    job = definition(var(**OUTSIDE) | {"when": "x < 0"})
    (read,) = job.reads

    assert (read.mode, read.url, read.path, read.type) == (Mode.OUTSIDE, OUTSIDE["url"], "a", "int")
    assert (read.signer, read.max_age, job.outside) == (WALLET.lower(), 60, (0,))
    assert definition(var(**OUTSIDE)).outside == ()
    assert (
        parse_path('$.data[0]["a.b"].1')
        == parse_path("data[0]['a.b'].1")
        == ("data", 0, "a.b", "1")
    )


def test_an_upkeep_checks_with_its_data_and_performs():
    keys = {"calls": None, "gas": 90_000, "upkeep": {"target": OTHER, "check_data": "0x12"}}
    check = keccak(b"checkUpkeep(bytes)")[:4] + eth_abi.encode(["bytes"], [b"\x12"])

    assert run(keys).resolver_check() == (Mode.SIMULATE, OTHER, check, 2_000_000, ACCOUNT)
    assert run(keys).calls(0) == [(OTHER, 0, keccak(b"performUpkeep(bytes)")[:4])]
    assert "`keepers`" in error_of(keys, resolver_off_chain=True).cause
    assert definition(keys | {"keepers": [WALLET]}, resolver_off_chain=True).off_chain


def test_a_gelato_job_pins_the_selector_that_it_states_or_else_the_one_that_was_found():
    def pinned(**keys):
        job = definition({"calls": None, "resolver": GELATO | keys}, resolver_selector=b"seen")
        assert job.resolver.kind is ResolverKind.GELATO
        return job.executions[0].calls[0].template.data

    assert (pinned(), pinned(selector="go(uint)")) == (b"seen", keccak(b"go(uint256)")[:4])


def test_a_compute_call_keeps_its_input_as_json_and_off_the_chain():
    text = file(f"""
        fund: {{token: {TOKEN}, amount: 0.05}}
        calls:
          - compute:
              model: chat
              sla: 2m
              input: {{messages: [secret, "1", no], max_tokens: 9, top_p: 0.5, n: , echo: true}}
    """)
    (compute,) = read_job(text).computes
    request = {"messages": ["secret", "1", "no"], "max_tokens": 9, "top_p": 0.5, "n": None}

    def orders(escrow):
        return [SealedOrder(Order(b"c" * 32, *[1] * 8), "cid", escrow, 60)]

    assert (compute.input, compute.options) == (request | {"echo": True}, {"sla": 120})
    made = compiled(text, orders=orders(50_000))
    assert b"secret" not in made.definition + made.metadata
    assert len(decode(made.definition).executions[0].calls) == 3
    assert "may cost 0.050001" in error_of(text, orders=orders(50_001)).cause


def test_the_orders_that_a_definition_posts_are_decoded_and_look_alikes_are_not():
    order = SealedOrder(Order(b"c" * 32, *range(1, 8), 0), cid_of(b"task"), 50_000, 60)
    fund, compute = {"token": TOKEN, "amount": 1}, {"compute": {"model": "chat", "input": "x"}}
    posting = compiled({"fund": fund, "calls": [compute]}, orders=[order]).definition

    assert list(posted_orders(posting)) == [order]
    assert posted_locations(posting) == [order.task_cid.encode()]
    assert posted_jobs(posting, OTHER) == {job_id_of(OTHER, order.order.c)}

    post = decode(posting).executions[0].calls[2].template.data
    for data in (b"wrap" + post, post[:-64]):
        other = compiled({"calls": [{"to": OTHER, "data": data}]}).definition
        assert list(posted_orders(other)) == []
    assert list(posted_orders(posting[:-1])) == []


def test_a_direct_call_is_written_like_a_jobs():
    function = "f(uint256[],string)(bool,int8)"
    data = eth_abi.encode(["uint256[]", "string"], [[1, 2_000], "=[a]"])

    assert encode_call(function, ["[1, 2e3]", "=[a]"])[4:] == data
    with pytest.raises(InvalidInput, match="takes 2 values, not 3"):
        encode_call(function, ["[]", "a", "b"])
    with pytest.raises(InvalidInput, match="Only a job"):
        encode_call(function, ["[=now]", "a"])
