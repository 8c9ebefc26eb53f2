"""A tiny SmolLM3, a loopback stand-in for the hub that holds it, and processes that ask for it."""

import hashlib
import json
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import pairwise

import numpy as np
import pytest
from gguf.vocab import bytes_to_unicode

WIDTH, HEADS, LAYERS = 128, 4, 2
CALL = '<tool_call>\n{"name": "get_kyc", "arguments": {"player": "%s"}}\n</tool_call>'
# Each of these tokens leads to the next. A prompt ends in the first, so every reply is two calls.
REPLY = ["\n", CALL % "player_7", "\n" + CALL % "player_42", "<|im_end|>"]
COMMIT = "c0" * 20

PARENT_PROGRAM = """
import asyncio, dataclasses, json, sys
from loopwright.utils.concurrency import run_sync
from loopwright.models.local import serve

server = run_sync(asyncio.to_thread(serve, sys.argv[1]))
print(json.dumps(dataclasses.asdict(server)), flush=True)
sys.stdin.read()
"""


def encode_token_text(text):
    return "".join(bytes_to_unicode()[byte] for byte in text.encode())


def build_tiny_model():
    """The files of its repo. The weights are random, but for the output layer's rows that make it say REPLY."""
    words = [*bytes_to_unicode().values(), "ab", encode_token_text(REPLY[1]), encode_token_text(REPLY[2])]
    added = ["<|im_start|>", "<|im_end|>", "<think>", "</think>"]
    tokens = words + added
    random = np.random.default_rng(0)
    embedding = random.normal(size=(len(tokens), WIDTH))
    output = random.normal(scale=0.01, size=embedding.shape)
    for token, following in pairwise(REPLY):
        output[tokens.index(encode_token_text(following))] = embedding[tokens.index(encode_token_text(token))]
    weights = {"model.embed_tokens": embedding, "lm_head": output, "model.norm": np.ones(WIDTH)}
    rows = {f"self_attn.{part}": WIDTH for part in "qo"} | {f"self_attn.{part}": WIDTH // 2 for part in "kv"}
    rows |= {f"mlp.{part}": WIDTH for part in ("gate", "up", "down")}
    for layer in range(LAYERS):
        for name, count in rows.items():
            weights[f"model.layers.{layer}.{name}_proj"] = random.normal(scale=0.02, size=(count, WIDTH))
        for name in ("input", "post_attention"):
            weights[f"model.layers.{layer}.{name}_layernorm"] = np.ones(WIDTH)
    config = {
        "architectures": ["SmolLM3ForCausalLM"],
        "vocab_size": len(tokens),
        "hidden_size": WIDTH,
        "intermediate_size": WIDTH,
        "num_hidden_layers": LAYERS,
        "num_attention_heads": HEADS,
        "num_key_value_heads": HEADS // 2,
        "max_position_embeddings": 4096,
        "rms_norm_eps": 1e-6,
        "rope_theta": 10000.0,
    }
    tokenizer = {
        "model": {"vocab": {word: number for number, word in enumerate(words)}, "merges": [["a", "b"]]},
        "added_tokens": [{"id": tokens.index(text), "content": text, "special": "|" in text} for text in added],
    }
    return {
        "config.json": json.dumps(config).encode(),
        "tokenizer.json": json.dumps(tokenizer).encode(),
        "model.safetensors": encode_safetensors(weights),
    }


def encode_safetensors(weights):
    header, data = {}, b""
    for name, values in weights.items():
        bits = (values.astype("<f4").view("<u4") >> 16).astype("<u2").tobytes()
        offsets = [len(data), len(data) + len(bits)]
        header[f"{name}.weight"] = {"dtype": "BF16", "shape": values.shape, "data_offsets": offsets}
        data += bits
    text = json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + data


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), HubHandler)
        self.repos = {"tiny/model": build_tiny_model()}
        self.downloads = []  # (file, first byte)
        self.corrupts_weights = False
        self.stall_after = None  # bytes of a file
        self.released = threading.Event()


class HubHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        parent, name, *rest = self.path.partition("?")[0].removeprefix("/api/models").strip("/").split("/")
        files = self.server.repos.get(f"{parent}/{name}")
        if files is None:
            self.start_reply(404, 0)
        elif not rest:
            self.send_json({"id": f"{parent}/{name}", "sha": COMMIT})
        elif rest[0] == "tree":
            self.send_json([build_tree_entry(path, content) for path, content in files.items()])
        else:
            self.send_file(rest[-1], files[rest[-1]])

    def send_file(self, name, content):
        start = int(self.headers.get("Range", "bytes=0-").removeprefix("bytes=").rstrip("-"))
        self.server.downloads.append((name, start))
        body = content[start:]
        if self.server.corrupts_weights and name.endswith(".safetensors"):
            body = body[::-1]
        self.start_reply(206 if start else 200, len(body))
        sent = self.wfile.write(body[: self.server.stall_after])
        if sent < len(body):
            self.server.released.wait()

    def send_json(self, value):
        body = json.dumps(value).encode()
        self.start_reply(200, len(body))
        self.wfile.write(body)

    def start_reply(self, status, length):
        self.send_response(status)
        self.send_header("Content-Length", str(length))
        self.end_headers()

    def log_message(self, *_):
        pass


def build_tree_entry(path, content):
    entry = {"type": "file", "path": path, "size": len(content), "oid": COMMIT}
    if not path.endswith(".json"):
        entry["lfs"] = {"oid": hashlib.sha256(content).hexdigest(), "size": len(content), "pointerSize": 130}
    return entry


@pytest.fixture
def hub(project, monkeypatch):
    with Hub() as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("HF_HOME", str(project / "hf"))
        monkeypatch.delenv("HF_TOKEN", raising=False)
        monkeypatch.delenv("HF_HUB_OFFLINE", raising=False)
        yield server
        server.released.set()
        server.shutdown()


@pytest.fixture
def start_parent(hub):
    """Starts a process that serves a model from a worker thread, prints the server, and waits for its input to end."""
    started = []

    def start(model="tiny/model"):
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        started.append(subprocess.Popen([sys.executable, "-c", PARENT_PROGRAM, model], text=True, **pipes))
        return started[-1]

    yield start
    for process in started:
        process.kill()
        process.wait()
