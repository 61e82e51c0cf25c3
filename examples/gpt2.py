"""GPT-2 in plain NumPy, generating text greedily with a cache of keys and values.

    python examples/gpt2.py "Alan Turing theorized that computers would one day become"
    python examples/gpt2.py "Hello" --model path/to/folder --tokens 100

It needs xlapy's `examples` extra. `--backend numpy` runs the same functions without the compiler.
"""

import argparse
import json
import time
from pathlib import Path

import numpy as np
import optree

import xlapy


def layer_norm(x, p):
    centred = x - x.mean(-1, keepdims=True)
    return centred / np.sqrt(x.var(-1, keepdims=True) + 1e-5) * p["weight"] + p["bias"]


def linear(x, p):
    return x @ p["weight"] + p["bias"]


def gelu(x):
    return 0.5 * x * (1 + np.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x**3)))


def softmax(x):
    weights = np.exp(x - x.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


def attention(x, p, keys, values, start):
    """Adds the tokens `x`, which stand from `start` on, to the cache, and attends over it."""
    heads, length, depth = keys.shape
    q, k, v = linear(x, p["c_attn"]).reshape(len(x), 3, heads, depth).transpose(1, 2, 0, 3)
    keys[:, start : start + len(x)] = k
    values[:, start : start + len(x)] = v
    is_visible = np.arange(length) <= start + np.arange(len(x))[:, None]
    scores = np.where(is_visible, q @ keys.mT / depth**0.5, -np.inf)
    return linear((softmax(scores) @ values).swapaxes(0, 1).reshape(x.shape), p["c_proj"])


def next_token(params, cache, tokens, start):
    """The likeliest token after `tokens`, and the cache with them in it."""
    x = params["wte"]["weight"][tokens] + params["wpe"]["weight"][start : start + len(tokens)]
    for number, (keys, values) in enumerate(cache):
        p = params["h"][str(number)]
        x += attention(layer_norm(x, p["ln_1"]), p["attn"], keys, values, start)
        x += linear(gelu(linear(layer_norm(x, p["ln_2"]), p["mlp"]["c_fc"])), p["mlp"]["c_proj"])
    logits = params["wte"]["weight"] @ layer_norm(x[-1], params["ln_f"])
    return logits.argmax(keepdims=True), cache


def generate(step, params, heads, prompt, count):
    """Yields `count` tokens. `step` is `next_token`, compiled or not."""
    shape = heads, len(prompt) + count, params["wte"]["weight"].shape[1] // heads
    cache = [(np.zeros(shape, np.float32), np.zeros(shape, np.float32)) for _ in params["h"]]
    tokens, start = np.array(prompt), 0
    for _ in range(count):
        (tokens, cache), start = step(params, cache, tokens, start), start + len(tokens)
        yield tokens.item()


def load(model):
    """The weights as nested dicts, the settings and the tokenizer, from a folder or the hub."""
    from huggingface_hub import snapshot_download
    from safetensors.numpy import load_file
    from tokenizers import Tokenizer

    files = ["model.safetensors", "config.json", "tokenizer.json"]
    folder = Path(model if Path(model).is_dir() else snapshot_download(model, allow_patterns=files))
    params = {}
    for name, array in load_file(folder / files[0]).items():
        *path, last = name.removeprefix("transformer.").split(".")
        branch = params
        for key in path:
            branch = branch.setdefault(key, {})
        branch[last] = array
    config = json.loads((folder / files[1]).read_text())
    return params, config, Tokenizer.from_file(str(folder / files[2])).compile()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("prompt")
    parser.add_argument(
        "--model", default="openai-community/gpt2", help="a folder, or a hub's name"
    )
    parser.add_argument("--tokens", type=int, default=40)
    parser.add_argument("--backend", choices=["cuda", "cpu", "numpy"])
    options = parser.parse_args()
    params, config, tokenizer = load(options.model)
    prompt, step = tokenizer.encode(options.prompt).ids, next_token
    if not prompt or not 0 < options.tokens <= config["n_positions"] - len(prompt):
        parser.error(f"give a prompt and some tokens, {config['n_positions']} at most in all")
    if options.backend != "numpy":
        step = xlapy.jit(next_token, donate_argnames="cache", backend=options.backend)
        params = optree.tree_map(lambda x: xlapy.device_put(x, options.backend), params)
    tokens, times = [], []
    for token in generate(step, params, config["n_head"], prompt, options.tokens):
        tokens.append(token)
        times.append(time.perf_counter())
    print(tokenizer.decode(prompt + tokens, skip_special_tokens=False))
    if len(times) > 2:  # The first two steps compile.
        print(f"\n{1e3 * (times[-1] - times[1]) / (len(times) - 2):.2f} ms a token")


if __name__ == "__main__":
    main()
