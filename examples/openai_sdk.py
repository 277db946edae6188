"""OpenAI's own package, against `piecework gateway`."""

import os

from openai import OpenAI

client = OpenAI(base_url="http://127.0.0.1:8403/v1", api_key=os.environ["PIECEWORK_GATEWAY_TOKEN"])

answer = client.embeddings.create(model="all-MiniLM-L6-v2", input="The cat sat on the mat.")
print(len(answer.data[0].embedding), "dimensions for", answer.piecework["cost"], "atomic units")

print(client.responses.create(model="chat", input="Say hello.", max_output_tokens=50).output_text)
