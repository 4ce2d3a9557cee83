"""Exports the sentence encoder all-MiniLM-L6-v2 to C, for three lengths that share one copy of its weights.

pip install huggingface_hub safetensors
python examples/sentence_encoder/export.py out
gcc -O2 -I out examples/sentence_encoder/similar.c out/encoder.o -lm -o similar
./similar out/vocab.txt "A man is eating food." "Someone has a meal." "The stock market fell."
"""

import shutil
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

import fusel

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
LENGTHS = {"short": 16, "medium": 64, "long": 256}
HEAD_WIDTH = 32

Weights = dict[str, np.ndarray]


def encode(weights: Weights, ids: jax.Array, count: jax.Array) -> jax.Array:
    """The unit vector of a sentence, which is the first `count` of the tokens in `ids`."""
    w = {name: jnp.asarray(value) for name, value in weights.items()}

    def dense(name: str, x: jax.Array) -> jax.Array:
        return x @ w[f"{name}.weight"].T + w[f"{name}.bias"]

    def normalize(name: str, x: jax.Array) -> jax.Array:
        x = jax.nn.standardize(x, variance=x.var(-1, keepdims=True), epsilon=1e-12)
        return x * w[f"{name}.LayerNorm.weight"] + w[f"{name}.LayerNorm.bias"]

    is_token = jnp.arange(len(ids)) < count
    x = w["embeddings.word_embeddings.weight"][ids] + w["embeddings.token_type_embeddings.weight"][0]
    x = normalize("embeddings", x + w["embeddings.position_embeddings.weight"][: len(ids)])
    for number in range(sum(name.endswith("query.bias") for name in w)):
        layer = f"encoder.layer.{number}"
        q, k, v = (
            dense(f"{layer}.attention.self.{part}", x).reshape(len(ids), -1, HEAD_WIDTH)
            for part in ("query", "key", "value")
        )
        mixed = jax.nn.dot_product_attention(q, k, v, mask=is_token[None, None]).reshape(x.shape)
        x = normalize(f"{layer}.attention.output", x + dense(f"{layer}.attention.output.dense", mixed))
        hidden = jax.nn.gelu(dense(f"{layer}.intermediate.dense", x), approximate=False)
        x = normalize(f"{layer}.output", x + dense(f"{layer}.output.dense", hidden))
    total = x.sum(0, where=is_token[:, None])
    return total / jnp.linalg.norm(total)


def export(weights: Weights, folder: Path) -> Path:
    encoder = fusel.jit(lambda ids, count: encode(weights, ids, count))
    modules = {
        name: encoder.lower(np.zeros(length, np.int32), np.int32(0)) for name, length in LENGTHS.items()
    }
    return fusel.export(modules, folder, "encoder").object


def main(folder: Path) -> None:
    from huggingface_hub import hf_hub_download
    from safetensors.numpy import load_file

    weights = load_file(hf_hub_download(MODEL, "model.safetensors"))
    written = export(weights, folder)
    shutil.copyfile(hf_hub_download(MODEL, "vocab.txt"), folder / "vocab.txt")
    weight_bytes = sum(value.nbytes for value in weights.values())
    print(f"{written} has {written.stat().st_size / 1e6:.1f} MB, for {weight_bytes / 1e6:.1f} MB of weights")


if __name__ == "__main__":
    main(Path(sys.argv[1] if len(sys.argv) > 1 else "out"))
