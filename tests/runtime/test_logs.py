"""The log's two formats, as a process really writes them."""

import json
import sys

from tests.support.commands import run

PROGRAM = """
import logging
from piecework.runtime.logs import log_to_stderr
log_to_stderr()
log = logging.getLogger("piecework.part")
log.debug("Detail.")
logging.getLogger("library").debug("POST https://endpoint/api-key")
fields = {"job_id": "0x01", "reason": "bad\\n2030-01-01 ERROR forged\\x1b[2J", "level": "forged"}
log.info("Skipped job %(job_id)s: %(reason)s.", fields)
try:
    1 / 0
except ZeroDivisionError:
    log.exception("A bug.")
"""


def log_of(**settings):
    return run(sys.executable, "-c", PROGRAM, **settings).stderr


def test_a_json_line_has_the_messages_fields_and_its_traceback():
    written = log_of(PIECEWORK_LOG_FORMAT="JSON", PIECEWORK_LOG_LEVEL=" debug")
    detail, skipped, bug = map(json.loads, written.splitlines())
    assert (detail["level"], detail["message"]) == ("debug", "Detail.")
    assert (skipped["level"], skipped["logger"]) == ("info", "piecework.part")
    assert skipped["job_id"] == "0x01"
    assert skipped["time"].endswith("+00:00")
    assert bug["traceback"].endswith("ZeroDivisionError: division by zero")
    assert "\x1b" not in written


def test_untrusted_text_cannot_start_a_line_of_the_text_log():
    skipped, bug, *traceback = log_of().splitlines()
    assert skipped.endswith(r"INFO Skipped job 0x01: bad\n2030-01-01 ERROR forged\x1b[2J.")
    assert bug.endswith("ERROR A bug.")
    assert traceback[0] == "Traceback (most recent call last):"


def test_an_unknown_format_is_rejected_with_the_choices():
    assert "PIECEWORK_LOG_FORMAT must be one of text, json." in log_of(PIECEWORK_LOG_FORMAT="xml")
