import json

import pytest

from piecework.keys.wallet import Wallet
from piecework.protocol import container, payloads
from piecework.protocol.container import BadContainer, SealError
from piecework.protocol.errors import InvalidInput
from piecework.protocol.ids import cid_of, is_cid, job_id_of
from piecework.protocol.payloads import BadEnvelope, BadResult, Task

CLIENT, PROVIDER = Wallet(b"\x11" * 32), Wallet(b"\x12" * 32)
BOX_KEY, RESULT_KEY = container.box_key_of(PROVIDER), container.result_key_of(CLIENT)
TASK = Task(CLIENT.address, bytes(RESULT_KEY.public_key), {"input": "secret"}, "line-1")
JOB, OTHER_JOB = "0x" + "aa" * 32, "0x" + "bb" * 32


def test_the_published_vectors_hold():
    c = container.commitment_of(b"\x01" + b"\x33" * 80 + b"hello")
    dek = container.derive_dek(b"\x22" * 32, CLIENT.address)
    assert [CLIENT.address, TASK.result_key.hex(), dek.hex(), c.hex()] == [
        "0x19e7e376e7c213b7e7e7e46cc70a5dd086daff2a",
        "83897367d7bec8b510292c08601c0dcafab91459815791c5bd5b86b2bb490237",
        "601d6a601da9314683ab838e7e3821e12c0fdbed529f4c64768f0300babd9fc5",
        "895576903e2b7fa4ec8959cc36e1985415544193f1883f59a0a9a366cfb052b0",
    ]
    assert job_id_of(CLIENT.address, c) == (
        "0xe54a7c8ba0525b3f6b8dada1e3bccaf54a59a740aae7920747b950f901e9db89"
    )
    assert cid_of(b"hello") == "bafkreibm6jg3ux5qumhcn2b3flc3tyu6dmlb4xa7u5bf44yegnrjhc4yeq"
    assert is_cid(cid_of(b"hello"))


def test_a_container_opens_only_for_its_recipient_and_its_owners_job():
    sealed = container.seal_container(TASK.encode(), CLIENT.address, bytes(BOX_KEY.public_key))
    assert len(sealed) == len(TASK.encode()) + container.OVERHEAD
    opened = container.open_container(sealed, CLIENT.address, BOX_KEY)
    assert Task.decode(opened, CLIENT.address) == TASK
    with pytest.raises(SealError, match="another key"):
        container.open_container(sealed, CLIENT.address, RESULT_KEY)
    with pytest.raises(SealError, match="another owner"):
        container.open_container(sealed, PROVIDER.address, BOX_KEY)


def test_nothing_is_sealed_to_a_key_that_anyone_could_open():
    with pytest.raises(SealError, match="not a usable"):
        container.seal(bytes(32), b"secret")


def test_a_container_needs_its_whole_header_and_a_known_version():
    assert len(container.commitment_of(b"\x01" * 81)) == 32
    for bad, code in ((b"\x01" * 80, "too_short"), (b"\x02" * 81, "bad_version")):
        with pytest.raises(BadContainer) as caught:
            container.commitment_of(bad)
        assert caught.value.code == code


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"v": "vorq-env-v2"}, "not a vorq-env-v1"),
        ({"owner": PROVIDER.address}, "another owner"),
        ({"input": None}, "no input"),
        ({"result_key": "0x" + "11" * 32}, "result_key"),
        ({"custom_id": 5}, "custom_id"),
        ({"input": json.loads("[" * 300 + "]" * 300)}, "not a vorq-env-v1"),
    ],
)
def test_a_bad_envelope_is_rejected_without_being_quoted(change, reason):
    envelope = json.loads(TASK.encode()) | change
    with pytest.raises(BadEnvelope, match=reason) as caught:
        Task.decode(json.dumps(envelope).encode(), CLIENT.address)
    assert "secret" not in str(caught.value) + repr(TASK)


def test_a_result_opens_only_when_sealed_to_us_and_stamped_for_the_job():
    stored = payloads.seal_result({"text": "hi", "vorq": "forged"}, JOB, TASK)
    assert payloads.open_result(stored, JOB, RESULT_KEY) == ({"text": "hi"}, "line-1")
    with pytest.raises(BadResult, match="not stamped"):
        payloads.open_result(stored, OTHER_JOB, RESULT_KEY)
    with pytest.raises(BadResult, match="does not open"):
        payloads.open_result(stored, JOB, BOX_KEY)
    with pytest.raises(BadResult, match="not sealed"):
        payloads.open_result(json.dumps({"vorq": {"job_id": JOB}}).encode(), JOB, RESULT_KEY)


def test_a_reason_for_one_job_does_not_pass_for_anothers():
    sealed = payloads.seal_fail_detail("too long", JOB, TASK.result_key)
    assert payloads.open_fail_detail(sealed, JOB, RESULT_KEY) == "too long"
    with pytest.raises(BadResult, match="not stamped"):
        payloads.open_fail_detail(sealed, OTHER_JOB, RESULT_KEY)


def test_input_units_are_a_quarter_of_the_compact_json():
    assert payloads.units_in_of({"input": "x" * 27}) == 9
    assert payloads.units_in_of({"input": "é" * 28}) == 10
    assert payloads.units_in_of(1) == 1


def test_output_units_are_the_requests_own_ceiling():
    assert payloads.units_out_of({"max_tokens": 7, "max_output_tokens": 5}) == 5
    assert payloads.units_out_of({"max_tokens": None}) == 4096
    with pytest.raises(InvalidInput, match="max_tokens must be a whole number"):
        payloads.units_out_of({"max_tokens": "7"})


@pytest.mark.parametrize("value", [b"bytes", float("nan"), "\ud800"])
def test_input_that_is_not_json_is_rejected(value):
    with pytest.raises(InvalidInput, match="cannot be written as JSON"):
        payloads.units_in_of({"input": value})
