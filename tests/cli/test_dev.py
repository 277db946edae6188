"""`piecework dev` and `piecework node`, as processes."""

import json
import socket

import httpx
import pytest

from piecework import Client
from tests.support.commands import (
    complaint,
    dev,
    free_port,
    is_listening,
    report,
    require_model,
    serving,
    until,
)

EMBEDDER = "all-MiniLM-L6-v2"


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "dev"


def deployment_in(folder):
    return json.loads((folder / "deployment.json").read_text())


def rpc(folder, method, *params):
    request = {"jsonrpc": "2.0", "id": 1, "method": method, "params": params}
    return httpx.post(deployment_in(folder)["rpc_url"], json=request, trust_env=False).json()[
        "result"
    ]


def test_it_goes_on_where_it_was_even_on_a_clock_that_was_moved(folder, tmp_path):
    require_model()
    (tmp_path / "note.txt").write_text("Read me after a restart.")
    submit = ("compute", "submit", tmp_path / "note.txt", "--model", EMBEDDER)
    with dev(folder, "--no-keeper") as process:
        first = deployment_in(folder)
        rpc(folder, "evm_increaseTime", 3 * 86_400)
        before = report(*submit, PIECEWORK_DEPLOYMENT=folder)
    assert process.returncode == 0
    assert not any(is_listening(first[url]) for url in ("rpc_url", "node_url"))

    with dev(folder):
        assert deployment_in(folder)["contracts"] == first["contracts"]
        # Running clients find the chain again, unless another program has just taken its port.
        moved = deployment_in(folder)["rpc_url"] != first["rpc_url"]
        assert not moved or is_listening(first["rpc_url"])
        again = report("compute", "result", before["id"], PIECEWORK_DEPLOYMENT=folder)
        after = report(*submit, PIECEWORK_DEPLOYMENT=folder)
    assert again["result"] == before["result"]
    assert after["state"] == "settled"
    assert after["posted_at"] >= before["posted_at"]


def test_it_works_again_after_being_killed(folder):
    require_model()
    with dev(folder) as process, Client(folder) as client:
        client.embed("before")
        process.kill()
        until(lambda: not is_listening(deployment_in(folder)["rpc_url"]))
    with dev(folder), Client(folder) as client:
        assert len(client.embed("after", timeout=30).vectors) == 1


def test_the_parts_can_run_as_separate_processes_on_timed_blocks(folder, tmp_path):
    require_model()
    port = free_port()
    with dev(folder, "--no-node", "--block-time", "0.25", port=port):
        assert deployment_in(folder)["node_url"] == f"http://127.0.0.1:{port}"
        assert not is_listening(deployment_in(folder)["node_url"])
        node = ("node", "--dir", folder, "--port", port)
        with (
            serving(*node, ready="The node is at", log=tmp_path / "node.log") as process,
            serving("worker", "--dir", folder, ready="Serving", log=tmp_path / "worker.log"),
            Client(folder) as client,
        ):
            assert len(client.embed("apart", timeout=30).vectors) == 1
        assert process.returncode == 0
    keys = [account["key"][2:] for account in deployment_in(folder)["accounts"].values()]
    logs = "".join(log.read_text() for log in tmp_path.glob("*.log"))
    assert not any(secret in logs for secret in (*keys, "apart"))


def test_a_busy_port_is_named_before_anything_starts(folder):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        message = complaint("dev", "--dir", folder, "--port", port, "--no-worker")
    assert f"Port {port} is in use" in message
    assert not folder.exists()


def test_a_second_one_in_the_same_folder_leaves_the_first_alone(folder):
    with dev(folder, "--no-worker"):
        first = deployment_in(folder)
        assert str(folder) in complaint("dev", "--dir", folder, "--port", 0, "--no-worker")
        assert deployment_in(folder) == first
        assert report("compute", "list", PIECEWORK_DEPLOYMENT=folder) == []


def test_without_anvil_it_says_how_to_get_it(folder, tmp_path):
    nothing = {"PATH": tmp_path, "XDG_CACHE_HOME": tmp_path, "HOME": tmp_path}
    assert "Foundry" in complaint("dev", "--dir", folder, "--port", 0, "--no-worker", **nothing)


def test_a_node_without_its_chain_says_so_and_keeps_the_url_to_itself(deployed, tmp_path):
    deployed.save(tmp_path / "deployment.json")
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{closed.getsockname()[1]}/v2/a-secret-api-key"
        message = complaint("node", "--dir", tmp_path, "--port", 0, "--rpc-url", url)
    assert "cannot be reached" in message
    assert "a-secret-api-key" not in message
