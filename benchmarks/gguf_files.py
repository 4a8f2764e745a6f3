"""A Hugging Face model of Llama's kind as a GGUF file for llama.cpp: every matrix in Q4_0, and no tokenizer."""

import gguf
import numpy as np

from mnnconv.llm.source import open_source

Q4_0 = gguf.GGMLQuantizationType.Q4_0
_NAMES = {"query": "attn_q", "key": "attn_k", "value": "attn_v", "output": "attn_output"}
_NAMES |= {"gate": "ffn_gate", "up": "ffn_up", "down": "ffn_down"}


def write_q4_0(source, path):
    model = open_source(source).model
    sizes, ends = model.architecture, model.ends()
    if sizes.family != "llama":
        raise SystemExit(f"only Llama's architecture is written as GGUF, not {sizes.family}")
    file = gguf.GGUFWriter(path, "llama")
    file.add_context_length(sizes.context)
    file.add_embedding_length(sizes.hidden)
    file.add_feed_forward_length(sizes.intermediate)
    file.add_block_count(len(sizes.layers))
    file.add_head_count(sizes.heads)
    file.add_head_count_kv(sizes.kv_heads)
    file.add_rope_dimension_count(sizes.head_size)
    file.add_rope_freq_base(sizes.layers[0].rope.frequencies[1] ** (-sizes.head_size / 2))
    file.add_layer_norm_rms_eps(ends.norm.epsilon)
    file.add_vocab_size(sizes.vocabulary)
    file.add_tokenizer_model("none")

    def add_matrix(name, weights):
        file.add_tensor(f"{name}.weight", gguf.quantize(np.ascontiguousarray(weights), Q4_0), raw_dtype=Q4_0)

    add_matrix("token_embd", ends.head.weights if sizes.tied else ends.embeddings)
    if not sizes.tied:
        add_matrix("output", ends.head.weights)
    file.add_tensor("output_norm.weight", ends.norm.gamma)
    for index in range(len(sizes.layers)):
        layer = model.layer(index)
        file.add_tensor(f"blk.{index}.attn_norm.weight", layer.attention_norm.gamma)
        file.add_tensor(f"blk.{index}.ffn_norm.weight", layer.mlp_norm.gamma)
        for name, linear in layer.linears().items():
            weights = linear.weights
            if name in ("query", "key"):  # llama.cpp rotates neighbours, and not the two halves of a head
                halves = weights.reshape(-1, 2, sizes.head_size // 2, sizes.hidden)
                weights = halves.swapaxes(1, 2).reshape(weights.shape)
            add_matrix(f"blk.{index}.{_NAMES[name]}", weights)
    file.write_header_to_file()
    file.write_kv_data_to_file()
    file.write_tensors_to_file()
    file.close()
