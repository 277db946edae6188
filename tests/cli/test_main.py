import io
import os
import subprocess
import sys

import pytest

import piecework
from piecework import InvalidInput
from piecework.cli import main
from piecework.cli.output import print_table
from piecework.cli.textfile import read_text
from piecework.protocol.text import safe

HEAVY = {"aiohttp", "pydantic", "eth_abi", "eth_account", "fastapi", "sqlalchemy", "onnxruntime"}


def python(code, **options):
    return subprocess.run(
        [sys.executable, "-c", code], stderr=subprocess.PIPE, text=True, **options
    )


def test_help_imports_nothing_heavy():
    commands = ["--help", "compute", "balance", "admin", "dev", "demo", "node", "worker"]
    run = python(
        "import sys; from piecework.cli import main\n"
        f"for command in {commands}: assert main([command, '--help']) == 0\n"
        "print(*sys.modules, file=sys.stderr)",
        stdout=subprocess.DEVNULL,
    )
    assert run.returncode == 0, run.stderr
    assert not HEAVY & set(run.stderr.split())


@pytest.mark.parametrize("command", ["gateway", "node", "worker", "keeper", "publish-box-key"])
def test_a_commands_help_says_where_its_key_comes_from(command, capsys):
    assert main([command, "--help"]) == 0
    assert "PIECEWORK_KEYSTORE" in capsys.readouterr().out


def test_every_public_name_exists_and_no_other():
    assert all(getattr(piecework, name).__name__ == name for name in piecework.__all__)
    with pytest.raises(ImportError, match="Clent"):
        from piecework import Clent  # noqa: F401


def test_an_expected_error_is_one_line_on_stderr(capsys):
    assert main(["compute", "list"]) == 1
    out, err = capsys.readouterr()
    assert out == ""
    assert err.startswith("error: No deployment was found. Run `piecework dev`")
    assert err.count("\n") == 1


def test_an_error_of_the_system_names_the_file(tmp_path, capsys):
    (tmp_path / "file").touch()
    assert main(["compute", "submit", str(tmp_path / "file" / "x"), "--model", "m"]) == 1
    assert capsys.readouterr().err == f"error: {tmp_path}/file/x: Not a directory.\n"


def test_ctrl_c_exits_with_130_and_no_traceback():
    run = python(
        "import asyncio, signal, sys; from piecework.cli import app, main\n"
        "@app.command\n"
        "async def hang():\n"
        "    signal.signal(signal.SIGINT, signal.default_int_handler)\n"
        "    signal.raise_signal(signal.SIGINT)\n"
        "sys.exit(main(['hang']))"
    )
    assert (run.returncode, run.stderr) == (130, "")


def test_a_closed_pipe_is_quiet():
    reader, writer = os.pipe()
    os.close(reader)
    run = python(
        "import sys; from piecework.cli import app, main\n"
        "app.command(lambda: print('report'), name='talk')\n"
        "sys.exit(main(['talk']))",
        stdout=writer,
    )
    os.close(writer)
    assert (run.returncode, run.stderr) == (141, "")


def test_control_characters_are_spelled_out_and_other_text_is_kept():
    assert safe("a\x1b]0;x\x07\r\x9b\u202eb\ud800") == r"a\x1b]0;x\x07\r\x9b\u202eb\ud800"
    ordinary = "naïve 日本語 👩\u200d🔬 [bold]\n\tשמש"
    assert safe(ordinary) == ordinary


def test_a_table_aligns_wide_characters_and_keeps_a_row_on_one_line(capsys):
    print_table(("name", "n"), [("日本", 1), ("a\nb", 2)])
    assert capsys.readouterr().out == "name  n\n日本  1\na\\nb  2\n"


@pytest.mark.parametrize(
    "saved", [b"\xc3\xa9\n\nb", b"\xef\xbb\xbf\xc3\xa9\r\n\r\nb\r\n", b"\xc3\xa9\r\rb\r\r "]
)
def test_how_a_file_was_saved_makes_no_difference(tmp_path, monkeypatch, saved):
    (tmp_path / "f").write_bytes(saved)
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(saved)))
    assert read_text(tmp_path / "f", max_bytes=len(saved)) == "é\n\nb"
    assert read_text("-", max_bytes=len(saved)) == "é\n\nb"


@pytest.mark.parametrize(
    ("saved", "reason"),
    [
        (b"", "is empty"),
        (b"\xef\xbb\xbf \r\n", "is empty"),
        (b"%PDF\0\1", "binary file"),
        ("hi".encode("utf-16"), "UTF-16"),
        ("hi".encode("utf-16-le"), "UTF-16"),
        ("a\ncafé".encode("cp1252"), r"not UTF-8 text \(line 2\)"),
        (b"x" * 11, "larger than 10 bytes"),
    ],
)
def test_a_file_that_is_not_text_says_what_it_is(tmp_path, saved, reason):
    (tmp_path / "f").write_bytes(saved)
    with pytest.raises(InvalidInput, match=reason):
        read_text(tmp_path / "f", max_bytes=10)


def test_a_missing_file_and_a_folder_are_told_apart(tmp_path):
    with pytest.raises(InvalidInput, match="There is no file"):
        read_text(tmp_path / "f", max_bytes=10)
    with pytest.raises(InvalidInput, match="is a folder"):
        read_text(tmp_path, max_bytes=10)
