"""Functions, cron lines and JSON paths as people copy them from other tools."""

import json
from textwrap import indent

import pytest
import yaml

from piecework.conditions import encode_call, parse_path
from tests.conditions.jobs import OTHER, WALLET, compiled, definition, error_of, file
from tests.conditions.test_reference import VALIDATOR

BALANCE_OF = {
    "constant": True,
    "inputs": [{"internalType": "address", "name": "who", "type": "address"}],
    "name": "balanceOf",
    "outputs": [{"internalType": "uint256", "name": "", "type": "uint256"}],
    "stateMutability": "view",
    "type": "function",
}
NATSPEC = """\
/// @notice What `who` holds (see balanceOf(address)).
/** Isn't { cached. */
function balanceOf(
    address who // the holder, (any)
)
    public
    view
    virtual
    override(ERC20, IERC20)
    returns (uint256 /* wei */)
{
    if (who == address(0)) { revert("}"); }
    return _balances[who];
}
"""


def read_with(function):
    """A file whose read has `function` after its key, as it was pasted."""
    read = f"read: {OTHER}\nargs: [{WALLET}]\nfunction: {function}"
    return file(f"vars:\n  held:\n{indent(read, '    ')}\nwhen: held > 0")


@pytest.mark.parametrize(
    "function",
    [
        "balanceOf(address) (uint)",
        "balanceOf(address who) returns (uint balance)",
        "function balanceOf(address) view returns (uint256)",
        "function balanceOf(address owner) view returns (uint256) @29000",
        "function balanceOf(address account) external view returns (uint256);",
        "function balanceOf(address payable _owner) constant returns (uint256 balance) {",
        "function balanceOf(address a) public view onlyRole(roles(1)) live returns(uint) {}",
        "balanceOf(address a) external view virtual override returns (uint256); // ERC-20",
        "function balanceOf(\n    address who\n  ) external view returns (uint256);",
        "|\n" + indent(NATSPEC, "  "),
        json.dumps(BALANCE_OF),
        json.dumps([BALANCE_OF]),
        repr(json.dumps(BALANCE_OF)),
        "|\n" + indent(json.dumps(BALANCE_OF, indent=2) + ",", "  "),
        '["function balanceOf(address) view returns (uint256)"]',
    ],
    ids=lambda text: text[:70],
)
def test_a_function_means_the_same_however_it_was_copied(function):
    assert compiled(read_with(function)) == compiled(read_with("balanceOf(address)(uint256)"))
    VALIDATOR.validate(yaml.safe_load(read_with(function)))


@pytest.mark.parametrize(
    "function",
    [
        "Function: transfer(address _to, uint256 _value)",
        "Function: transfer(address to, uint256 amount) ***",
        "Function: transfer(address to, uint256 amount)\n\nMethodID: 0xa9059cbb\n[0]:  00",
    ],
)
def test_a_function_can_be_copied_from_a_transaction_on_etherscan(function):
    assert encode_call(function, [OTHER, 1]) == encode_call("transfer(address,uint256)", [OTHER, 1])


def test_structs_and_arrays_mean_the_same_in_every_form():
    members = [{"name": "to", "type": "address"}, {"name": "data", "type": "bytes"}]
    entry = {"name": "f", "inputs": [{"name": "calls", "type": "tuple[]", "components": members}]}
    forms = [
        "f((address,bytes)[])",
        "function f(tuple(address to, bytes data)[] calldata calls) payable",
        "function f((address payable to, bytes memory data)[] memory calls) external;",
        json.dumps(entry),
    ]

    assert len({encode_call(form, [[[OTHER, "0x01"]]]) for form in forms}) == 1
    assert encode_call("f(address payable[] to)", [[]]) == encode_call("f(address[])", [[]])


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        ("function f(IERC20 token) external", "a contract as address"),
        ("function f(IRouter.Params calldata p) external", "a struct as its members"),
        ("Function: exactInputSingle(tuple params)", "a struct as its members"),
        ("function f(uint a) internal", "internal function cannot be called"),
        ("event Transfer(address indexed from)", "not a function but an event"),
        ("0xa9059cbb", "A selector does not give"),
        ("1. approve (0x095ea7b3)", "A selector does not give"),
        ("Function: f(uint a) MethodID: 0xa9059cbb", "selector of f(uint256) is 0xb3de648b"),
        ("def f(a: uint256) -> bool:", "is not a function, like"),
        ("f(uint256) g(uint256)", "is not a function, like"),
        ("function f() external; function g() external;", "is not a function, like"),
        ("function f() external\nfunction g() external", "is not a function, like"),
        ("function f() public {} function g() public {}", "is not a function, like"),
        ("function f(uint a, // folded into one line uint b)", "is not a function, like"),
        (f"f(uint[{'9' * 5_000}])", "is not a function, like"),
        ([BALANCE_OF, BALANCE_OF], "has 2 entries"),
        (BALANCE_OF | {"type": "event"}, "of type 'event'"),
        ({"name": "f"}, "`name` and `inputs`"),
        ('{"name": "f", "inputs": [{"name": "a"}]}', "`type` is missing"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_what_is_not_one_callable_function_is_rejected_with_the_cause(function, cause):
    error = error_of({"calls": [{"to": OTHER, "function": function}]})

    assert (error.path, cause in error.cause) == ("calls[0].function", True), error


@pytest.mark.parametrize(
    ("line", "unix", "zone"),
    [
        ("0 */5 * * * *", "*/5 * * * *", "UTC"),
        ("00 30 9 * * 1-5", "30 9 * * 1-5", "UTC"),
        ("0 0/15 * * * ?", "0-59/15 * * * *", "UTC"),
        ("0 0 12 ? * WED", "0 12 * * WED", "UTC"),
        ("0 9 1 * ?", "0 9 1 * *", "UTC"),
        ("CRON_TZ=UTC 0 0 1 1 * *", "0 1 1 * *", "UTC"),
        ("CRON_TZ=America/New_York 0 30 2 * * *", "30 2 * * *", "America/New_York"),
        ("TZ=Asia/Tokyo  30 4 * * *", "30 4 * * *", "Asia/Tokyo"),
        ("CRON_TZ=Europe/Berlin @daily", "0 0 * * *", "Europe/Berlin"),
    ],
)
def test_a_cron_line_means_what_it_does_on_a_chainlink_node(line, unix, zone):
    keys = {"runs": 9, "start": "2027-02-01"}
    expected = compiled(keys | {"cron": unix, "timezone": zone})

    assert compiled(keys | {"cron": line}) == expected
    assert compiled(keys | {"cron": line, "timezone": zone}) == expected


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"cron": "CRON_TZ=UTC * */20 * * * *"}, "seconds, must be 0"),
        ({"cron": "30 0 9 * * *"}, "seconds, must be 0"),
        ({"cron": "0 0 9 * * ? 2027"}, "not five fields"),
        ({"cron": "0 9 * * ? *"}, "year"),
        ({"cron": "0 9 ? * MON-FRI *"}, "year"),
        ({"cron": "0 0 9 */2 * MON"}, "disagree"),
        ({"cron": "@every 1h30m"}, "`every: 1h30m`"),
        ({"cron": "CRON_TZ=Europe/Berln 0 9 * * *"}, "`Europe/Berlin`?"),
        ({"cron": "CRON_TZ=UTC"}, "not five fields"),
        ({"cron": "CRON_TZ=UTC 0 9 * * *", "timezone": "Asia/Tokyo"}, "`timezone` is Asia/Tokyo"),
    ],
    ids=str,
)
def test_a_cron_line_that_cannot_be_kept_to_is_rejected_with_the_cause(keys, cause):
    error = error_of(keys)

    assert (error.path, cause in error.cause) == ("cron", True), error


def test_a_numbered_weekday_in_a_line_that_may_be_quartzs_gets_a_warning():
    (warning,) = compiled({"runs": 2, "cron": "0 0 9 ? * 2"}).warnings

    assert "1 is Monday" in warning


def outside(path):
    value = {"url": "https://a.example", "type": "uint", "signer": WALLET, "max_age": "5m"}
    return {"vars": {"price": value | {"path": path}}, "when": "price > 0"}


@pytest.mark.parametrize(
    ("path", "steps"),
    [
        ("RAW,ETH,USD,PRICE", ("RAW", "ETH", "USD", "PRICE")),
        ("data, 0, price", ("data", "0", "price")),
        ("0,last price", ("0", "last price")),
        ("result,ETH/USD", ("result", "ETH/USD")),
        ('data["a,b"].c', ("data", "a,b", "c")),
        ('["/a"]', ("/a",)),
    ],
)
def test_a_path_with_commas_is_stored_as_every_keeper_reads_it(path, steps):
    assert parse_path(definition(outside(path)).reads[0].path) == steps


@pytest.mark.parametrize(
    ("path", "cause"),
    [
        ("data.prices,0", "commas or with dots"),
        ("Global Quote,05. price", '["05. price"]'),
        ("data,prices[0]", "commas or with dots"),
        ("data,,price", "is not a path"),
        ("data,-1", "from the end"),
        ("/data/price", "JSON Pointer"),
    ],
)
def test_a_path_that_would_find_nothing_is_rejected_with_the_cause(path, cause):
    error = error_of(outside(path))

    assert (error.path, cause in error.cause) == ("vars.price.path", True), error


def test_a_path_that_yaml_cuts_at_its_commas_is_told_to_be_quoted():
    text = "vars: {p: {url: 'https://a.example', path: RAW,ETH, type: uint}}"

    assert "a comma ends a value" in error_of(file(text)).cause
