"""llama.cpp as a peer, on a GGUF made from the same weights. Needs `llama-cpp-python` and `gguf`.

Install the former from source (`--no-binary llama-cpp-python`), so that it is built for this CPU.
"""

import ctypes
import json
import tempfile
from pathlib import Path

import gguf
import llama_cpp
import numpy as np
from safetensors.flax import load_file

from benchmarks.cpu_workloads import Job

_BATCH_TOKENS = 512
_QUIET = llama_cpp.llama_log_callback(lambda level, text, user_data: None)


class Gguf:
    """A loaded model: F32, or what llama.cpp's own quantiser makes of that, such as Q8_0 or Q4_0."""

    def __init__(self, folder: Path, file_type: str = "F32") -> None:
        llama_cpp.llama_log_set(_QUIET, ctypes.c_void_p())
        llama_cpp.llama_backend_init()
        self._scratch = tempfile.TemporaryDirectory()
        floats, path = (Path(self._scratch.name, f"{name}.gguf") for name in ("F32", file_type))
        self.vocab_size = _write_gguf(folder, floats)
        if path != floats:
            params = llama_cpp.llama_model_quantize_default_params()
            params.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{file_type}")
            if status := llama_cpp.llama_model_quantize(bytes(floats), bytes(path), ctypes.byref(params)):
                raise RuntimeError(f"llama_model_quantize returned {status}.")
            floats.unlink()
        self.model = llama_cpp.llama_model_load_from_file(bytes(path), llama_cpp.llama_model_default_params())


class LlamaCpp:
    """Continuous batching over the C API, with a KV stream per sequence."""

    def __init__(self, file: Gguf, threads: int, flash_attention: bool, kv_dtype: str) -> None:
        self._file = file
        self._batch = llama_cpp.llama_batch_init(_BATCH_TOKENS, 0, 1)
        self._contexts: dict[tuple[int, int], llama_cpp.llama_context_p] = {}
        self._params = params = llama_cpp.llama_context_default_params()
        params.n_batch = params.n_ubatch = _BATCH_TOKENS
        params.n_threads = params.n_threads_batch = threads
        params.flash_attn_type = int(flash_attention)
        params.type_k = params.type_v = {"float32": 0, "float16": 1}[kv_dtype]
        params.kv_unified = False

    def __call__(self, job: Job) -> list[list[int]]:
        context = self._context(job)
        # The longest outputs first: it batches only consecutive streams, and so they stay consecutive.
        order = sorted(range(len(job.prompts)), key=lambda index: -job.new_tokens[index])
        streams = [list(job.prompts[index]) for index in order]
        ends = [len(job.prompts[index]) + job.new_tokens[index] for index in order]
        for stream, tokens in enumerate(streams):
            slots = [(stream, position) for position in range(len(tokens))]
            for start in range(0, len(slots), _BATCH_TOKENS):
                self._step(context, streams, slots[start : start + _BATCH_TOKENS])
        while slots := [(i, len(tokens) - 1) for i, tokens in enumerate(streams) if len(tokens) < ends[i]]:
            self._step(context, streams, slots)
        return [streams[order.index(index)][-count:] for index, count in enumerate(job.new_tokens)]

    def _context(self, job: Job) -> llama_cpp.llama_context_p:
        length = max(map(len, job.prompts)) + max(job.new_tokens)
        size = len(job.prompts), -(-length // 256) * 256
        if size not in self._contexts:
            self._params.n_seq_max, self._params.n_ctx = size[0], size[0] * size[1]
            self._contexts[size] = llama_cpp.llama_init_from_model(self._file.model, self._params)
        llama_cpp.llama_memory_clear(llama_cpp.llama_get_memory(self._contexts[size]), False)
        return self._contexts[size]

    def _step(
        self, context: llama_cpp.llama_context_p, streams: list[list[int]], slots: list[tuple[int, int]]
    ) -> None:
        """Runs these (stream, position) slots, and extends each stream whose last token is among them."""
        batch = self._batch
        batch.n_tokens = len(slots)
        for row, (stream, position) in enumerate(slots):
            batch.token[row], batch.pos[row] = streams[stream][position], position
            batch.n_seq_id[row], batch.seq_id[row][0] = 1, stream
            batch.logits[row] = position == len(streams[stream]) - 1
        if status := llama_cpp.llama_decode(context, batch):
            raise RuntimeError(f"llama_decode returned {status}.")
        for row, (stream, _) in enumerate(slots):
            if batch.logits[row]:
                logits = llama_cpp.llama_get_logits_ith(context, row)
                streams[stream].append(int(np.ctypeslib.as_array(logits, (self._file.vocab_size,)).argmax()))


def _write_gguf(folder: Path, path: Path) -> int:
    """Converts a plain Llama checkpoint, without its tokenizer. Returns the size of its vocabulary."""
    config = json.loads((folder / "config.json").read_text())
    if config["model_type"] != "llama" or config.get("rope_scaling"):
        raise ValueError("The llama.cpp peer converts only Llama models without rope scaling.")
    heads = {"q_proj": config["num_attention_heads"], "k_proj": config["num_key_value_heads"]}
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config["vocab_size"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(heads["q_proj"])
    writer.add_head_count_kv(heads["k_proj"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for file in sorted(folder.glob("*.safetensors")):
        for name, stored in load_file(file).items():
            tensor = np.asarray(stored, np.float32)
            if count := heads.get(name.split(".")[-2]):  # it rotates neighbouring features, not halves
                tensor = tensor.reshape(count, 2, -1, tensor.shape[1]).swapaxes(1, 2).reshape(tensor.shape)
            writer.add_tensor(names.get_name(name, try_suffixes=(".weight",)), tensor)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return int(config["vocab_size"])
