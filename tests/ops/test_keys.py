"""`piecework keys`, and the keys that are for the development chain alone."""

import errno
import hashlib
import io
import json

import pytest
from Crypto.Cipher import AES

from piecework import AsyncClient
from piecework.chain.deployment import Account, find_deployment
from piecework.chain.tx.policy import DEFAULT_POLICY
from piecework.chain.tx.sender import Sender
from piecework.keys.accounts import default_dev_dir
from piecework.keys.development import (
    DevelopmentKey,
    new_development_wallet,
    reject_development_key,
)
from piecework.keys.keystore import NoWallet, find_wallet, open_keystore
from piecework.keys.wallet import CURVE_ORDER, Wallet
from piecework.protocol.ids import checksummed, keccak
from piecework.runtime.files import write_new
from tests.cli.invoke import Cli
from tests.ops.site import CHAIN_ID, new_wallet
from tests.support.http import Reply, Server

ANVILS_FIRST = "0xac0974bec39a17e36ba4a6b4d238ff944bacb478cbed5efcae784d7bf4f2ff80"
HARDHATS_LAST = "0xdf57089febbacf7ba0bc227dafbffa9fc08a93fdc68e1e42411a14efcf23656e"
PASSWORD = " pass wörd "


@pytest.fixture
def cli(deployed, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("PIECEWORK_KEYSTORE_PASSWORD", PASSWORD)
    monkeypatch.chdir(tmp_path)
    return Cli(deployed, tmp_path, monkeypatch, capsys)


@pytest.fixture
def typing(monkeypatch):
    """`typing(*lines)` puts somebody at a terminal."""

    def sit_down(*lines):
        answers = iter(lines)
        monkeypatch.delenv("PIECEWORK_KEYSTORE_PASSWORD", raising=False)
        monkeypatch.setattr("piecework.keys.keystore.has_terminal", lambda: True)
        monkeypatch.setattr("getpass.getpass", lambda prompt: next(answers))

    return sit_down


def pipe(monkeypatch, data):
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(data)))


async def test_a_new_keystore_is_private_standard_and_never_replaced(cli, tmp_path):
    address = (await cli.json("keys", "new", "keys/a.json"))["address"]
    path = tmp_path / "keys/a.json"
    assert (path.stat().st_mode & 0o777, list(path.parent.iterdir())) == (0o600, [path])

    # Web3 Secret Storage, followed without the library that wrote the file.
    keystore = json.loads(before := path.read_text())
    crypto, kdf = keystore["crypto"], keystore["crypto"]["kdfparams"]
    assert (keystore["version"], crypto["cipher"], kdf["r"], kdf["p"]) == (3, "aes-128-ctr", 8, 1)
    salt, sealed = bytes.fromhex(kdf["salt"]), bytes.fromhex(crypto["ciphertext"])
    derived = hashlib.scrypt(PASSWORD.encode(), salt=salt, n=kdf["n"], r=8, p=1, dklen=32)
    assert keccak(derived[16:] + sealed).hex() == crypto["mac"]
    iv = bytes.fromhex(crypto["cipherparams"]["iv"])
    cipher = AES.new(derived[:16], AES.MODE_CTR, nonce=b"", initial_value=iv)
    assert Wallet(cipher.decrypt(sealed)).address == address

    assert "replaces nothing" in await cli.error("keys", "new", path)
    assert path.read_text() == before
    assert (await cli("keys", "address", path)).out == checksummed(address) + "\n"
    (path.parent / "notes.txt").write_text("not a keystore")
    listed = await cli.json("keys", "list", "keys")
    assert listed == [{"address": address, "keystore": "keys/a.json"}]


async def test_a_key_is_imported_from_a_pipe_a_prompt_or_a_keystore(cli, typing, monkeypatch):
    wallet = new_wallet()
    key = wallet.secret.hex()
    pipe(monkeypatch, f"\ufeff0X{key.upper()}\r\n\r\n".encode())
    piped = await cli("keys", "import", "piped.json")
    typing(key, "one", "one", "one", "two", "two", "two")
    typed = await cli("keys", "import", "typed.json")
    copied = await cli("keys", "import", "copied.json", "--from", "typed.json")
    opened = await cli("keys", "address", "copied.json")
    for outcome in (piped, typed, copied, opened):
        assert outcome.out == checksummed(wallet.address) + "\n"
        assert key not in outcome.err.lower()


async def test_nothing_is_written_for_a_bad_key_or_password(cli, typing, monkeypatch, tmp_path):
    key = new_wallet().secret.hex()
    pipe(monkeypatch, key[1:].encode())
    refusals = [await cli.error("keys", "import", "a.json"), await cli.error("keys", "import", key)]
    assert "not a wallet key" in refusals[0]
    assert "That is a key, where" in refusals[1]
    assert key[1:] not in "".join(refusals)

    monkeypatch.delenv("PIECEWORK_KEYSTORE_PASSWORD")
    assert "no terminal" in await cli.error("keys", "new", "a.json")
    typing("one", "two", "")
    assert "passwords differ" in await cli.error("keys", "new", "a.json")
    assert "empty password" in await cli.error("keys", "new", "a.json")
    assert [path.name for path in tmp_path.iterdir()] == ["deployment.json"]


@pytest.mark.parametrize(
    ("damage", "why"),
    [
        ({"cipherparams": {"iv": "00" * 16}}, "another key than it names"),
        ({"kdfparams": {"dklen": float("inf")}}, "kdfparams"),
        ({"kdfparams": {"n": 2**40}}, "kdfparams"),
        ({"ciphertext": None}, "is damaged"),
    ],
)
async def test_a_damaged_keystore_gives_no_other_key_and_no_hang(cli, tmp_path, damage, why):
    await cli.json("keys", "new", path := tmp_path / "a.json")
    keystore = json.loads(path.read_text())
    path.write_text(json.dumps(keystore | {"crypto": keystore["crypto"] | damage}))
    assert why in await cli.error("keys", "address", path)


async def test_a_password_file_is_its_first_line_however_it_was_saved(cli, tmp_path, monkeypatch):
    address = (await cli.json("keys", "new", path := tmp_path / "a.json"))["address"]
    monkeypatch.setenv("PIECEWORK_KEYSTORE_PASSWORD_FILE", str(file := tmp_path / "password"))
    with pytest.raises(NoWallet, match="Unset one"):
        open_keystore(path)
    monkeypatch.delenv("PIECEWORK_KEYSTORE_PASSWORD")
    for text in (PASSWORD, f"{PASSWORD}\n", f"\ufeff{PASSWORD}\r\n\r\n"):
        file.write_bytes(text.encode())
        assert open_keystore(path).address == address
    for data, why in ((PASSWORD.encode("utf-16"), "not UTF-8"), (b"\n", "is empty")):
        file.write_bytes(data)
        with pytest.raises(NoWallet, match=why):
            open_keystore(path)


@pytest.mark.parametrize(
    ("key", "why"),
    [
        (ANVILS_FIRST, "anvil's and Hardhat's"),
        (HARDHATS_LAST, "anvil's and Hardhat's"),
        (f"{0xA11CE:064x}", "guess"),
        (f"{CURVE_ORDER - 1:064x}", "guess"),
        ("deadbeef" * 8, "guess"),
    ],
)
def test_a_key_that_everybody_has_works_on_the_development_chain_alone(deployed, key, why):
    assert find_wallet(deployed, "client", key).address == Wallet(key).address
    with pytest.raises(DevelopmentKey, match=why):
        find_wallet(deployed.model_copy(update={"chain_id": 1}), "client", key)


def test_a_key_of_piecework_dev_is_known_by_its_mark_or_by_a_file_at_hand(deployed):
    with pytest.raises(DevelopmentKey, match="`piecework dev` made it"):
        reject_development_key(Wallet(deployed.accounts["client"].key), 1)

    unmarked = new_wallet()
    reject_development_key(unmarked, 1)
    accounts = {"client": Account(address=unmarked.address, key=unmarked.secret.hex())}
    deployed.model_copy(update={"accounts": accounts}).save(default_dev_dir() / "deployment.json")
    with pytest.raises(DevelopmentKey, match="`piecework dev` made it"):
        Sender.one_shot(None, unmarked, 1, DEFAULT_POLICY)


async def test_a_file_that_claims_the_development_chain_is_not_believed(site):
    site.cli.use_key(site.chain.wallet("curation"))
    for command in (("admin", "sla", "allow", 60), ("automation", "list")):
        assert f"serves chain {CHAIN_ID}" in await site.cli.error(*command)
    assert "development key" in await site.error()


async def test_the_sdk_rejects_a_development_key_for_the_chain_that_a_node_names(deployed):
    class Node(Server):
        async def respond(self, received):
            contracts = deployed.contracts.model_dump(exclude={"automation_registry"})
            numbers = dict.fromkeys(("head_block", "block_time_ms", "fee_bps", "now"), 1)
            rest = {"decimals": 6, "gas_fee": "0.03", "allowed_slas": [], "contracts": contracts}
            domain = {"token_domain": {"name": "USDC", "version": "2"}}
            return Reply(200, {"chain_id": 1} | numbers | rest | domain)

    async with Node() as node:
        with pytest.raises(DevelopmentKey, match=r"rejected on chain 1\."):
            async with AsyncClient(node_url=node.url, key=new_development_wallet()) as client:
                await client.connect()


def test_the_endpoint_is_the_options_else_the_variables_else_the_files(cli, deployed, monkeypatch):
    assert find_deployment().rpc_url == deployed.rpc_url
    monkeypatch.setenv("PIECEWORK_RPC_URL", "variable")
    assert find_deployment().rpc_url == "variable"
    assert find_deployment(rpc_url="option").rpc_url == "option"
    # `piecework dev` and `demo` hand their own chain to their parts this way.
    assert find_deployment(deployed).rpc_url == deployed.rpc_url
    assert find_deployment(deployed.model_copy(update={"rpc_url": ""})).rpc_url == "variable"


def test_a_new_file_needs_no_hard_links_and_still_replaces_nothing(tmp_path, monkeypatch):
    def as_on_exfat(*_):
        raise PermissionError(errno.EPERM, "Operation not permitted")

    monkeypatch.setattr("os.link", as_on_exfat)
    write_new(path := tmp_path / "key.json", "first")
    with pytest.raises(FileExistsError):
        write_new(path, "second")
    assert (path.read_text(), list(tmp_path.iterdir())) == ("first", [path])
