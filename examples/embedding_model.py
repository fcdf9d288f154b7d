"""Turns text into vectors with all-MiniLM-L6-v2, on ONNX Runtime.

It is a module of its own, so that editing the workflow doesn't load the model again.
"""

import os
import threading
from pathlib import Path

import numpy as np
import onnxruntime
import pyarrow as pa
from tokenizers import Tokenizer, Truncation

MODEL = "Xenova/all-MiniLM-L6-v2"
MODEL_FILES = ["onnx/model.onnx", "tokenizer.json"]
WIDTH = 384
MOST_TOKENS = 512
CORES = os.cpu_count() or 1
VECTOR = pa.field("vector", pa.list_(pa.float32(), WIDTH))


class Model:
    def __init__(self, folder: Path) -> None:
        weights, vocabulary = (str(folder / name) for name in MODEL_FILES)
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1  # Several documents at once use the cores better than one does.
        self._session = onnxruntime.InferenceSession(weights, options, providers=["CPUExecutionProvider"])
        tokenizer = Tokenizer.from_file(vocabulary)
        tokenizer.padding, tokenizer.truncation = None, Truncation(max_length=MOST_TOKENS)
        self._tokenizer = tokenizer.compile()

    def vector(self, text: str) -> np.ndarray:
        """The mean of the tokens' vectors, scaled to length 1."""
        ids = np.array([self._tokenizer.encode(text).ids], dtype=np.int64)
        inputs = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
        mean = self._session.run(None, inputs)[0][0].mean(axis=0)
        return mean / np.linalg.norm(mean)


class Embedder:
    """Loads a model at its first use, and keeps it. Any number of threads may call it."""

    def __init__(self) -> None:
        self._models: dict[Path, Model] = {}
        self._loading = threading.Lock()
        self._cores = threading.Semaphore(CORES)

    def embed(self, folder: Path, passages: pa.Table) -> pa.Table:
        """Adds the column `vector` to a table that has the column `text`."""
        with self._loading:
            if folder not in self._models:
                self._models = {folder: Model(folder)}
            model = self._models[folder]
        with self._cores:
            vectors = np.array([model.vector(text) for text in passages["text"].to_pylist()], np.float32)
        return passages.append_column(VECTOR, pa.FixedSizeListArray.from_arrays(vectors.ravel(), WIDTH))
