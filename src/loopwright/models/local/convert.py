"""Turns a SmolLM3 model's safetensors into the 8-bit GGUF file that llama.cpp runs, one tensor at a time."""

import json
import sys
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from gguf.utility import LocalTensor, SafetensorsLocal
from numpy.typing import NDArray
from tqdm import tqdm  # type: ignore[import-untyped]

ARCHITECTURE = "SmolLM3ForCausalLM"
# NumPy has no bfloat16, so those are read as their bits.
STORED_TYPES = {"BF16": "<u2", "F16": "<f2", "F32": "<f4"}
ROTATED_PROJECTIONS = {"q_proj": "num_attention_heads", "k_proj": "num_key_value_heads"}
BATCH_ROWS = 64


def convert_model(source: Path, target: Path) -> None:
    config = json.loads((source / "config.json").read_bytes())
    shards = map(SafetensorsLocal, sorted(source.glob("*.safetensors")))
    tensors = {name: _map_tensor(name, tensor) for shard in shards for name, tensor in shard.tensors.items()}
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.SMOLLM3, config["num_hidden_layers"])

    writer = gguf.GGUFWriter(target, "smollm3")
    _add_dimensions(writer, config)
    _add_vocabulary(writer, config, json.loads((source / "tokenizer.json").read_bytes()))
    for name, tensor in tensors.items():
        if (gguf_name := names.get_name(name, try_suffixes=[".weight"])) is None:
            raise ValueError(f'the tensor "{name}" is not part of {ARCHITECTURE}')
        quantization = _get_quantization_type(tensor)
        size = int(np.prod(gguf.quant_shape_to_byte_shape(tensor.shape, quantization)))
        writer.add_tensor_info(gguf_name, tensor.shape, np.dtype(np.float32), size, raw_dtype=quantization)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    for name, tensor in create_progress_bar(tensors.items(), desc="Converting", unit="tensor"):
        writer.write_tensor_data(_encode_tensor(name, tensor, config))
    writer.close()


def create_progress_bar(*items: Any, **options: Any) -> Any:
    return tqdm(*items, mininterval=0.1 if sys.stderr.isatty() else 10, **options)  # A log keeps every update.


def _map_tensor(name: str, tensor: LocalTensor) -> NDArray[Any]:
    if tensor.dtype not in STORED_TYPES:
        raise ValueError(f'the tensor "{name}" is stored as {tensor.dtype}, not as {", ".join(STORED_TYPES)}')
    return tensor.mmap_bytes().view(STORED_TYPES[tensor.dtype]).reshape(tensor.shape)


def _get_quantization_type(tensor: NDArray[Any]) -> gguf.GGMLQuantizationType:
    # Four bits would be faster, but the model then fails more tasks.
    return gguf.GGMLQuantizationType.Q8_0 if tensor.ndim == 2 else gguf.GGMLQuantizationType.F32


def _encode_tensor(name: str, values: NDArray[Any], config: dict[str, Any]) -> NDArray[Any]:
    if values.ndim == 1:
        return _convert_to_float32(values)
    if heads_key := ROTATED_PROJECTIONS.get(name.split(".")[-2]):
        # Transformers rotates the two halves of a head against each other; llama.cpp rotates adjacent rows.
        values = values.reshape(config[heads_key], 2, -1, values.shape[1]).swapaxes(1, 2).reshape(values.shape)
    slices = (values[row : row + BATCH_ROWS] for row in range(0, len(values), BATCH_ROWS))
    return np.concatenate([gguf.quantize(_convert_to_float32(rows), _get_quantization_type(values)) for rows in slices])


def _convert_to_float32(values: NDArray[Any]) -> NDArray[np.float32]:
    if values.dtype == STORED_TYPES["BF16"]:  # the upper half of a float32
        return (values.astype(np.uint32) << 16).view(np.float32)
    return values.astype(np.float32)


def _add_dimensions(writer: gguf.GGUFWriter, config: dict[str, Any]) -> None:
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_Q8_0)
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_dimension_count(config["hidden_size"] // config["num_attention_heads"])
    # Transformers 5 saves the base under rope_parameters.
    writer.add_rope_freq_base((config.get("rope_parameters") or config)["rope_theta"])


def _add_vocabulary(writer: gguf.GGUFWriter, config: dict[str, Any], tokenizer: dict[str, Any]) -> None:
    tokens = [f"[PAD{token_id}]" for token_id in range(config["vocab_size"])]
    types = [gguf.TokenType.UNUSED] * len(tokens)
    for text, token_id in tokenizer["model"]["vocab"].items():
        tokens[token_id], types[token_id] = text, gguf.TokenType.NORMAL
    for added in tokenizer["added_tokens"]:
        tokens[added["id"]] = added["content"]
        types[added["id"]] = gguf.TokenType.CONTROL if added["special"] else gguf.TokenType.USER_DEFINED
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smaug-bpe")
    writer.add_token_list(tokens)
    writer.add_token_types(types)
    writer.add_token_merges([" ".join(pair) for pair in tokenizer["model"]["merges"]])
    writer.add_eos_token_id(tokens.index("<|im_end|>"))
    writer.add_add_bos_token(False)
