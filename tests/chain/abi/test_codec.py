"""Our ABI codec gives what eth-abi gives, and refuses what does not fit."""

import pytest
from eth_abi import abi
from hypothesis import given, settings
from hypothesis import strategies as st

from piecework.chain.abi.codec import AbiCodec, canonical_type
from piecework.protocol.errors import InvalidInput

LEAVES = {
    "uint8": st.integers(0, 2**8 - 1),
    **{f"uint{bits}": st.integers(0, 2**bits - 1) for bits in (16, 32, 64, 128)},
    "uint256": st.integers(0, 2**256 - 1),
    "int24": st.integers(-(2**23), 2**23 - 1),
    "int256": st.integers(-(2**255), 2**255 - 1),
    "bool": st.booleans(),
    "address": st.binary(min_size=20, max_size=20).map(lambda raw: "0x" + raw.hex()),
    "bytes4": st.binary(min_size=4, max_size=4),
    "bytes32": st.binary(min_size=32, max_size=32),
    "bytes": st.binary(max_size=70),
    "string": st.text("aé€", max_size=40),
}


@st.composite
def typed_values(draw, depth=3):
    """An ABI parameter, and a strategy for its values."""
    shape = draw(st.sampled_from(["leaf", "tuple", "[]", "[2]"] if depth else ["leaf"]))
    if shape == "leaf":
        name = draw(st.sampled_from(list(LEAVES)))
        return {"name": "", "type": name}, LEAVES[name]
    if shape == "tuple":
        fields = draw(st.lists(typed_values(depth - 1), min_size=1, max_size=3))
        components, values = zip(*fields, strict=True)
        return {"name": "", "type": "tuple", "components": components}, st.tuples(*values)
    item, values = draw(typed_values(depth - 1))
    many = st.lists(values, max_size=3).map(tuple) if shape == "[]" else st.tuples(values, values)
    return item | {"type": item["type"] + shape}, many


def codec_of(name):
    return AbiCodec([{"name": "", "type": name}])


@settings(derandomize=True, deadline=None, max_examples=200)
@given(st.lists(typed_values(), max_size=3), st.data())
def test_any_value_is_encoded_as_eth_abi_does_and_comes_back(typed, data):
    parameters = [parameter for parameter, _ in typed]
    values = tuple(data.draw(strategy) for _, strategy in typed)
    encoded = abi.encode([canonical_type(parameter) for parameter in parameters], values)
    codec = AbiCodec(parameters)
    assert codec.encode(values) == encoded
    assert codec.decode(encoded) == values
    if encoded:
        with pytest.raises(ValueError, match="the data ends"):
            codec.decode(encoded[:-32])


@pytest.mark.parametrize(
    ("name", "fits", "does_not"),
    [
        ("uint8", 255, 256),
        ("uint8", 0, -1),
        ("uint8", 1, True),
        ("uint8", 1, 1.0),
        ("int8", 127, 128),
        ("int8", -128, -129),
        ("bool", True, 1),
        ("address", "0x" + "aB" * 20, "0x" + "ab" * 19),
        ("address", "0x" + "ab" * 20, None),
        ("bytes4", b"four", b"five!"),
        ("bytes4", b"four", "four"),
        ("bytes32", "0x" + "ab" * 32, "0x" + "ab" * 33),
        ("bytes", b"text", "text"),
        ("string", "text", b"text"),
        ("uint8[2]", (1, 2), (1, 2, 3)),
    ],
)
def test_a_value_outside_its_type_is_rejected(name, fits, does_not):
    codec_of(name).encode([fits])
    with pytest.raises(InvalidInput, match="does not fit"):
        codec_of(name).encode([does_not])


@pytest.mark.parametrize(
    ("name", "words", "reason"),
    [
        ("uint8", [256], "wider than its type"),
        ("uint128", [2**128], "wider than its type"),
        ("int8", [128], "wider than its type"),
        ("bool", [2], "wider than its type"),
        ("address", [2**160], "wider than its type"),
        ("bytes4", [1], "wider than its type"),
        ("bytes", [2**64 - 1, 0], "the data ends"),
        ("bytes[1]", [2**64 - 1, 0], "the data ends"),
        ("bytes", [32, 2**255], "the data ends"),
        ("uint8[]", [32, 2**255], "the data ends"),
    ],
)
def test_data_of_another_shape_is_rejected(name, words, reason):
    with pytest.raises(ValueError, match=reason):
        codec_of(name).decode(b"".join(word.to_bytes(32) for word in words))
