"""What the scripted provider answers."""

EMBEDDING_MODEL = "all-MiniLM-L6-v2"


def chat_body(text):
    return {"choices": [{"message": {"content": text}, "finish_reason": "stop"}]}


def echo(task):
    prompt = task.input.get("input") or task.input["messages"][-1]["content"]
    return chat_body(f"You said: {prompt}"), 7


def lengths(task):
    texts = task.input["input"]
    texts = [texts] if isinstance(texts, str) else texts
    rows = [{"index": n, "embedding": [len(text), 0.5]} for n, text in enumerate(texts)]
    return {"object": "list", "data": rows[::-1]}, 0
