"""Finding a deployment and a key."""

import json

import pytest
from eth_account import Account

from piecework.chain.deployment import Deployment, find_deployment
from piecework.chain.errors import DeploymentError
from piecework.keys.accounts import default_dev_dir
from piecework.keys.keystore import NoWallet, find_wallet
from piecework.keys.wallet import Wallet
from piecework.protocol.ids import checksummed
from piecework.runtime.files import write_atomically

ADDRESS = "0x" + "ab" * 20
KEY, OTHER_KEY, STORED_KEY = ("0x" + digit * 64 for digit in "123")
FIELDS = {
    "rpc_url": "http://127.0.0.1:1/secret-path",
    "node_url": "http://127.0.0.1:2",
    "chain_id": 31337,
    "contracts": dict.fromkeys(
        ("job_registry", "provider_registry", "ask_registry", "usdc", "later"), checksummed(ADDRESS)
    ),
    "accounts": {"client": {"address": Wallet(KEY).address, "key": KEY}},
    "unknown": 1,
}


@pytest.fixture
def deployment():
    return Deployment.model_validate(FIELDS)


@pytest.fixture
def keystore(tmp_path, monkeypatch):
    path = tmp_path / "keystore.json"
    path.write_text(json.dumps(Account.encrypt(STORED_KEY, "pass", kdf="pbkdf2", iterations=1)))
    monkeypatch.setenv("PIECEWORK_KEYSTORE", str(path))
    monkeypatch.setenv("PIECEWORK_KEYSTORE_PASSWORD", "pass")
    return path


def test_the_file_is_private_versioned_and_checksummed(deployment, tmp_path):
    deployment.save(path := tmp_path / "new" / "deployment.json")
    saved = json.loads(path.read_text())
    assert (saved["format"], saved["contracts"]["usdc"]) == (1, checksummed(ADDRESS))
    assert path.stat().st_mode & 0o777 == 0o600
    assert Deployment.load(path) == deployment
    assert deployment.contracts.usdc == ADDRESS


def test_secrets_stay_out_of_the_repr(deployment):
    assert "secret-path" not in f"{deployment} {deployment!r}"
    assert KEY[2:] not in f"{deployment} {deployment!r}"


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_as_windows_saves_it_reads_the_same(deployment, tmp_path, encoding):
    path = tmp_path / "deployment.json"
    path.write_text(json.dumps(FIELDS, indent=1) + "\n\n", encoding=encoding, newline="\r\n")
    assert Deployment.load(path) == deployment


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        (json.dumps(FIELDS)[:-1], "not valid JSON at line 1"),
        ("[]", "not hold a JSON object"),
        (json.dumps(FIELDS | {"format": 3}), "Upgrade piecework"),
        (json.dumps(FIELDS | {"contracts": {}}), "contracts.job_registry: Field required"),
        (json.dumps(FIELDS | {"accounts": {"a": {"address": KEY, "key": KEY}}}), "not an address"),
    ],
)
def test_a_bad_file_is_explained_without_its_secrets(tmp_path, text, complaint):
    (path := tmp_path / "deployment.json").write_text(text)
    with pytest.raises(DeploymentError, match=complaint) as caught:
        Deployment.load(path)
    assert KEY[2:] not in str(caught.value)
    assert caught.value.__context__ is None


def test_deployments_are_looked_for_from_the_most_explicit_place(deployment, tmp_path, monkeypatch):
    def put(folder):
        deployment.model_copy(update={"models": [folder.name]}).save(folder / "deployment.json")
        return folder / "deployment.json"

    def found(path=None):
        return find_deployment(path, state_dir=tmp_path / "state").models[0]

    with pytest.raises(DeploymentError, match="Run `piecework dev`"):
        found()
    put(default_dev_dir())
    assert found() == "dev"
    put(tmp_path / "state")
    assert found() == "state"
    monkeypatch.setenv("PIECEWORK_DEPLOYMENT", str(put(tmp_path / "variable")))
    assert found() == "variable"
    assert found(put(tmp_path / "named")) == found(tmp_path / "named") == "named"
    with pytest.raises(DeploymentError, match="no such file"):
        found(tmp_path / "missing.json")


def test_keys_are_looked_for_from_the_most_explicit_place(deployment, keystore, monkeypatch):
    monkeypatch.setenv("PIECEWORK_KEY", OTHER_KEY + "\n")
    assert find_wallet(None, "client", KEY).address == Wallet(KEY).address
    assert find_wallet(deployment, "client").address == Wallet(OTHER_KEY).address
    monkeypatch.delenv("PIECEWORK_KEY")
    assert find_wallet(deployment, "client").address == Wallet(STORED_KEY).address
    monkeypatch.delenv("PIECEWORK_KEYSTORE")
    assert find_wallet(deployment, "client").address == Wallet(KEY).address


def test_a_deployments_own_keys_are_used_on_the_development_chain_only(deployment):
    for without_a_key in (deployment.model_copy(update={"chain_id": 1}), None):
        with pytest.raises(NoWallet, match="Set PIECEWORK_KEY"):
            find_wallet(without_a_key, "client")


def test_a_bad_key_is_rejected_and_not_repeated(deployment, monkeypatch):
    monkeypatch.setenv("PIECEWORK_KEY", KEY[:-1])
    with pytest.raises(NoWallet, match="PIECEWORK_KEY cannot be used") as caught:
        find_wallet(deployment, "client")
    assert KEY[2:20] not in str(caught.value)


def test_a_keystore_that_does_not_open_says_why(deployment, keystore, monkeypatch):
    def refused(complaint):
        with pytest.raises(NoWallet, match=complaint):
            find_wallet(deployment, "client")

    monkeypatch.setenv("PIECEWORK_KEYSTORE_PASSWORD", "wrong")
    refused("password does not open")
    monkeypatch.delenv("PIECEWORK_KEYSTORE_PASSWORD")
    monkeypatch.setattr("sys.stdin", None)
    refused("no terminal")
    keystore.write_text(KEY)
    refused("not an encrypted keystore")
    keystore.unlink()
    refused("Cannot read")


def test_a_write_that_fails_leaves_the_old_file_and_nothing_else(tmp_path, monkeypatch):
    def full_disk(descriptor):
        raise OSError("no space left")

    write_atomically(path := tmp_path / "file", b"old")
    monkeypatch.setattr("os.fsync", full_disk)
    with pytest.raises(OSError, match="no space"):
        write_atomically(path, b"new")
    assert (list(tmp_path.iterdir()), path.read_bytes()) == ([path], b"old")
