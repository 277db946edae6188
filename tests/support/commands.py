"""Running `piecework` as a user does: as a process of its own."""

import contextlib
import json
import os
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
BIN = Path(sys.executable).parent


def require_model():
    from piecework.worker import ModelUnavailable, fetch_model

    try:
        return fetch_model()
    except ModelUnavailable as error:
        if os.environ.get("CI") == "true":
            raise
        pytest.skip(str(error))


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def is_listening(url):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", int(url.rsplit(":", 1)[1].strip("/")))) == 0


def environment(**settings):
    own = {name: value for name, value in os.environ.items() if not name.startswith("PIECEWORK_")}
    path = {"PATH": f"{BIN}{os.pathsep}{own['PATH']}"}
    return own | path | {name: str(value) for name, value in settings.items()}


def run(*command, cwd=None, **settings):
    return subprocess.run(
        list(map(str, command)),
        cwd=cwd,
        env=environment(**settings),
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=100,
    )


def report(*arguments, **settings):
    """The JSON of a command that must succeed."""
    done = run(BIN / "piecework", *arguments, "--json", **settings)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def complaint(*arguments, **settings):
    """The message of a command that must fail."""
    done = run(BIN / "piecework", *arguments, **settings)
    assert (done.returncode, done.stdout) == (1, ""), done.stderr
    assert "Traceback" not in done.stderr
    return done.stderr


def until(condition, timeout=60):
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still {value!r} after {timeout} s"
        time.sleep(0.02)
    return value


@contextlib.contextmanager
def serving(*arguments, ready, log, **settings):
    """A command that runs until SIGTERM. `ready` is what it prints once it is."""
    with log.open("w") as output:
        process = subprocess.Popen(
            [BIN / "piecework", *map(str, arguments)],
            env=environment(**settings),
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
        )
    try:
        until(lambda: ready in log.read_text() or process.poll() is not None)
        assert process.poll() is None, log.read_text()
        yield process
    finally:
        process.terminate()
        process.wait(30)
    assert "Traceback" not in log.read_text()


def dev(folder, *options, port=0):
    arguments = ("dev", "--dir", folder, "--port", port, *options)
    return serving(*arguments, ready="Ready.", log=folder.with_suffix(".log"))
