"""Other engines, for a Python that has them and need not have specjax. `peers.Peer` runs it.

The first line of standard input holds an engine's options, and each further line the arguments of
a call. Each line gets one in reply, with the seconds that it took and the result.
"""

import json
import os
import sys
import time
from collections.abc import Callable


def vllm(**options: object) -> Callable[..., list[int]]:
    from vllm import LLM, SamplingParams

    engine = LLM(**options)

    def count_tokens(
        prompts: list[list[int]], lengths: list[int], stop_ids: list[int], **sampling: object
    ) -> list:
        common = {"temperature": 0, "detokenize": False, "ignore_eos": not stop_ids} | sampling
        params = [SamplingParams(max_tokens=n, stop_token_ids=stop_ids, **common) for n in lengths]
        results = engine.generate(
            [{"prompt_token_ids": x} for x in prompts], params, use_tqdm=False
        )
        return [len(sample.token_ids) for result in results for sample in result.outputs]

    return count_tokens


def _pretrained(path: str):
    import torch
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(path, dtype=torch.bfloat16)
    model.generation_config.update(do_sample=False, repetition_penalty=1.0)
    return model.to("cuda" if torch.cuda.is_available() else "cpu")


def assisted(model: str, assistant: str) -> Callable[..., list[int]]:
    """transformers' assisted generation, which takes one prompt at a time."""
    import torch

    target, draft = map(_pretrained, (model, assistant))

    def count_tokens(prompts: list[list[int]], lengths: list[int], stop_ids: list[int]) -> list:
        ids = torch.tensor(prompts, device=target.device)
        settings = {
            "assistant_model": draft,
            "max_new_tokens": lengths[0],
            "eos_token_id": stop_ids,
        }
        output = target.generate(ids, attention_mask=torch.ones_like(ids), **settings)
        return [output.shape[1] - ids.shape[1]]

    return count_tokens


def answers(model: str) -> Callable[..., list[str]]:
    """transformers' greedy answers to a batch of texts or chats."""
    from transformers import AutoTokenizer

    network = _pretrained(model)
    tokenizer = AutoTokenizer.from_pretrained(model, padding_side="left")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token

    def answer(prompts: list, max_new_tokens: int, stop: list[str]) -> list[str]:
        form = {"padding": True, "return_tensors": "pt"}
        if isinstance(prompts[0], str):
            batch = tokenizer(prompts, **form)
        else:
            form |= {"add_generation_prompt": True, "return_dict": True}
            batch = tokenizer.apply_chat_template(prompts, **form)
        output = network.generate(
            **batch.to(network.device),
            max_new_tokens=max_new_tokens,
            stop_strings=stop or None,
            tokenizer=tokenizer,
            pad_token_id=tokenizer.pad_token_id,
        )
        new_tokens = output[:, batch["input_ids"].shape[1] :]
        texts = tokenizer.batch_decode(new_tokens, skip_special_tokens=True)
        for string in stop:
            texts = [text.partition(string)[0] for text in texts]
        return texts

    return answer


def forward(model: str) -> Callable[..., int]:
    """transformers at its best: a bare forward pass over its own cache, without `generate`."""
    import torch
    from transformers import DynamicCache

    network = _pretrained(model)
    cache = DynamicCache()

    @torch.no_grad()
    def extend(tokens: int, afresh: bool = False) -> int:
        nonlocal cache
        cache = DynamicCache() if afresh else cache
        ids = torch.randint(network.config.vocab_size, (1, tokens), device=network.device)
        return network(ids, past_key_values=cache, logits_to_keep=1).logits.argmax().item()

    return extend


def gguf(model: str) -> Callable[[str], None]:
    """Writes a file for llama.cpp to time. It has no tokenizer, and RoPE's pairs are misordered."""
    import gguf

    network = _pretrained(model)
    config = network.config

    def write(file: str) -> None:
        writer = gguf.GGUFWriter(f"{file}.partial", "llama")
        writer.add_context_length(config.max_position_embeddings)
        writer.add_embedding_length(config.hidden_size)
        writer.add_block_count(config.num_hidden_layers)
        writer.add_feed_forward_length(config.intermediate_size)
        writer.add_head_count(config.num_attention_heads)
        writer.add_head_count_kv(config.num_key_value_heads)
        writer.add_layer_norm_rms_eps(config.rms_norm_eps)
        writer.add_vocab_size(config.vocab_size)
        writer.add_tokenizer_model("none")
        names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
        for name, weight in network.named_parameters():
            values = weight.half() if weight.ndim > 1 else weight.float()
            writer.add_tensor(names.get_name(name, [".weight"]), values.numpy(force=True))
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        os.replace(f"{file}.partial", file)

    return write


def main(kind: str) -> None:
    replies = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # The engines print too.
    function = globals()[kind](**json.loads(sys.stdin.readline()))
    print("[0, null]", file=replies)
    for arguments in map(json.loads, sys.stdin):
        start = time.perf_counter()
        result = function(**arguments)
        print(json.dumps([time.perf_counter() - start, result]), file=replies)


if __name__ == "__main__":
    main(sys.argv[1])
