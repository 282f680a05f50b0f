"""Streams an answer over gRPC: python serving/examples/grpc_stream.py [HOST:PORT]"""

import sys

from specjax_serving.client import Client, SamplingParams

with Client(sys.argv[1] if len(sys.argv) > 1 else "127.0.0.1:30001") as client:
    chat = [{"role": "user", "content": "Why is the sky blue?"}]
    for part in client.stream(chat, SamplingParams(max_new_tokens=48, temperature=0.7, seed=1)):
        print(part.text, end="", flush=True)
    print(f"\naccept length {part.summary.accept_length:.2f}")
