"""An ordinary sentence-transformers script, which embeds texts a chunk at a time."""

import argparse
import itertools
import json
from pathlib import Path

import torch
from sentence_transformers import SentenceTransformer

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model", help="a folder, or a name on the Hub")
parser.add_argument("texts", type=Path, help="JSON lines, each with a `text`")
parser.add_argument("--steps", type=int, default=40, help="chunks of 1,000 texts")
options = parser.parse_args()

model = SentenceTransformer(options.model, model_kwargs={"dtype": "bfloat16" if torch.cuda.is_available() else "auto"})
texts = itertools.cycle(json.loads(line)["text"] for line in options.texts.read_text("utf-8").splitlines())
for _ in range(options.steps):
    embeddings = model.encode(list(itertools.islice(texts, 1000)), normalize_embeddings=True)
print(f"The last chunk's mean similarity: {(embeddings @ embeddings.T).mean():.4f}")
