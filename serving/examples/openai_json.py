"""Asks for JSON through the openai client: python serving/examples/openai_json.py [HOST:PORT]"""

import sys

import openai

address = sys.argv[1] if len(sys.argv) > 1 else "127.0.0.1:30000"
schema = {
    "type": "object",
    "properties": {"color": {"enum": ["red", "green", "blue"]}},
    "required": ["color"],
    "additionalProperties": False,
}
with openai.OpenAI(base_url=f"http://{address}/v1", api_key="none") as client:
    answer = client.chat.completions.create(
        model="default",
        messages=[{"role": "user", "content": "What color is the sky?"}],
        response_format={"type": "json_schema", "json_schema": {"name": "sky", "schema": schema}},
        temperature=0,
    )
print(answer.choices[0].message.content)
