"""Stand-ins for servers that differ from OpenAI's API, with their routes, statuses and errors.

A token is a piece of four characters, so that a text can be too long with few words.
"""

from tests.support.http import Server
from tests.worker.servers import Answer, completion


def tokens_in(text):
    return -(-len(text) // 4)


def texts_in(given):
    return [given] if isinstance(given, str) else given


def prompt_tokens(request):
    return sum(tokens_in(str(message["content"])) for message in request["messages"])


def vector_of(text):
    return [float(len(text)), 0.5]


def embeddings(texts):
    rows = [{"index": n, "embedding": vector_of(text)} for n, text in enumerate(texts)]
    return Answer({"data": rows, "usage": {"prompt_tokens": sum(map(tokens_in, texts))}})


def error(status, message):
    return Answer({"error": {"code": status, "message": message}}, status)


class NamedServer(Server):
    """Answers `/a/b` with its method `a_b`."""

    def __init__(self):
        self.received = []

    async def respond(self, received):
        self.received.append(received)
        route = getattr(self, received.path.strip("/").replace("/", "_"), None)
        if route is None:
            return Answer("404 page not found", 404)
        return route(received.json) if received.method == "POST" else Answer(route)


class OpenAiReasoning(NamedServer):
    def v1_chat_completions(self, request):
        if "max_tokens" in request:
            use = "Use 'max_completion_tokens' instead."
            return error(
                400, f"Unsupported parameter: 'max_tokens' is not supported with this model. {use}"
            )
        if request["max_completion_tokens"] < 64:
            cause = "max_tokens or model output limit was reached"
            return error(400, f"Could not finish the message because {cause}.")
        return Answer(completion(tokens=64))


class Vllm(NamedServer):
    WORDINGS = (
        "This model's maximum context length is 4096 tokens. However, you requested {total} tokens "
        "({prompt} in the messages, {most} in the completion).",
        "'max_tokens' or 'max_completion_tokens' is too large: {most}. This model's maximum "
        "context length is 4096 tokens and your request has {prompt} input tokens.",
        "This model's maximum context length is 4096 tokens. However, you requested {most} output "
        "tokens and your prompt contains at least {prompt} input tokens.",
    )

    def __init__(self, wording=WORDINGS[-1]):
        super().__init__()
        self.v1_models = {"data": [{"id": "m", "owned_by": "vllm", "max_model_len": 4096}]}
        self._wording = wording

    def v1_chat_completions(self, request):
        prompt, most = prompt_tokens(request), request.get("max_tokens", 0)
        if prompt + most > 4096:
            return error(400, self._wording.format(prompt=prompt, most=most, total=prompt + most))
        return Answer(completion())


class LlamaCpp(NamedServer):
    def __init__(self):
        super().__init__()
        self.v1_models = {"data": [{"id": "m", "meta": {"n_ctx_train": 8192}}]}
        self.props = {"default_generation_settings": {"n_ctx": 2048}}
        self.props["modalities"] = {"vision": False, "audio": False}

    def v1_chat_completions(self, request):
        if prompt_tokens(request) >= 2048:
            return error(400, "the request exceeds the available context size, try increasing it")
        return Answer(completion())

    def v1_embeddings(self, request):
        texts = texts_in(request["input"])
        if (most := max(map(tokens_in, texts))) > 512:
            cure = "increase the physical batch size (current batch size: 512)"
            return error(500, f"input ({most} tokens) is too large to process. {cure}")
        return embeddings(texts)


class Tei(NamedServer):
    def __init__(self):
        super().__init__()
        self.info = {"max_input_length": 256, "max_client_batch_size": 32, "auto_truncate": True}

    def v1_embeddings(self, request):
        texts = texts_in(request["input"])
        return self._refusal(texts, True) or embeddings([text[:1024] for text in texts])

    def embed(self, request):
        texts = texts_in(request["inputs"])
        headers = {"x-compute-tokens": sum(map(tokens_in, texts))}
        vectors = [vector_of(text[:1024]) for text in texts]
        return self._refusal(texts, request.get("truncate", True)) or Answer(vectors, 200, headers)

    def _refusal(self, texts, truncate):
        if len(texts) > 32:
            cause = f"batch size {len(texts)} > maximum allowed batch size 32"
        elif not truncate and (most := max(map(tokens_in, texts))) > 256:
            cause = f"`inputs` must have less than 256 tokens. Given: {most}"
        else:
            return None
        return Answer({"error": cause, "error_type": "Validation"}, 422)


class Ollama(NamedServer):
    TOO_LONG = Answer({"error": "the input length exceeds the context length"}, 400)

    def __init__(self):
        super().__init__()
        self.v1_models = {"data": [{"id": "m:latest", "owned_by": "library"}]}
        self.api_ps = {"models": [{"name": "m:latest", "context_length": 256}]}

    def api_show(self, request):
        info = {"general.architecture": "llama", "llama.context_length": 131_072}
        return Answer({"model_info": info, "capabilities": ["completion", "tools"]})

    def v1_embeddings(self, request):
        return embeddings([text[:1024] for text in texts_in(request["input"])])

    def api_embed(self, request):
        texts = texts_in(request["input"])
        if request.get("truncate") is False and max(map(tokens_in, texts)) > 256:
            return self.TOO_LONG
        vectors = [vector_of(text[:1024]) for text in texts]
        return Answer({"embeddings": vectors, "prompt_eval_count": sum(map(tokens_in, texts))})

    def v1_chat_completions(self, request):
        return Answer(completion())

    def api_chat(self, request):
        if not all(isinstance(message["content"], str) for message in request["messages"]):
            return Answer({"error": "json: cannot unmarshal array into type string"}, 400)
        if request.get("truncate") is False and prompt_tokens(request) > 256:
            return self.TOO_LONG
        return Answer({"message": {"role": "assistant", "content": "H"}, "done": True})
