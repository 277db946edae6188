GAS_FEE, TOKEN, STEP = 30_000, 1_000_000, 1_000
START = 5 * TOKEN
REQUEST = {"max_tokens": 50, "messages": [{"role": "user", "content": "Hi"}]}
# The request is 15 units at 1 each, and each output unit costs 2.
CHARGE, CEILING = 15 + 2 * 5, 15 + 2 * 50


def ask(client, **options):
    return client.chat("Hi", "chat", parameters={"max_tokens": 50}, payment="channel", **options)
