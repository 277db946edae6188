"""Serves the development chain's `chat` model with a Python function.

Start `piecework dev --no-worker`, and then run this file.
"""

from piecework import Refusal, Reply, Request, Worker

worker = Worker()


@worker.serve("chat", rate_in="0.10", rate_out="0.40")
def shout(request: Request) -> Reply:
    text = request.parameters.get("input")
    if not isinstance(text, str):
        raise Refusal("invalid_input", "Send a string as `input`.")
    return Reply.text(text.upper(), completion_tok=len(text.split()))


worker.main()
