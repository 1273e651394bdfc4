"""Make what the example scripts load, with no download: `texts.jsonl`, and a folder for each model named.

The texts are the documented functions of Python's standard library, and the tokenizer is trained on them. Weights are
random. With a GPU the sizes are those of BERT-base, GPT-2 and Llama-3.2-1B; without one they are tiny.
"""

import argparse
import ast
import json
import random
import sysconfig
from pathlib import Path

import torch
import transformers as T
from tokenizers import ByteLevelBPETokenizer

ON_GPU = torch.cuda.is_available()
LLAMA_1B = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16, "vocab_size": 128256}
MODELS = {
    "bert": (T.AutoModel, {}),
    "gpt2": (T.AutoModelForCausalLM, {}),
    "llama": (T.AutoModelForCausalLM, LLAMA_1B | {"num_key_value_heads": 8, "tie_word_embeddings": True}),
}
TINY = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "vocab_size": 1024}
TINY |= {"num_attention_heads": 2, "num_key_value_heads": 2}


def functions():
    for path in sorted(Path(sysconfig.get_path("stdlib")).glob("*.py" if ON_GPU else "s*.py")):
        source = path.read_text("utf-8")
        lines = source.split("\n")
        for node in ast.walk(ast.parse(source)):
            if isinstance(node, ast.FunctionDef) and ast.get_docstring(node):
                text = "\n".join(line[node.col_offset :] for line in lines[node.lineno - 1 : node.end_lineno])
                yield {"text": text, "label": int(node.col_offset > 0)}  # whether it is a method


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("models", nargs="+", choices=MODELS)
names = parser.parse_args().models

rows = list(functions())
random.Random(0).shuffle(rows)
Path("texts.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))

pieces = ByteLevelBPETokenizer()
size = 16384 if ON_GPU else TINY["vocab_size"]
pieces.train_from_iterator((row["text"] for row in rows), size, show_progress=False, special_tokens=["<pad>", "<eos>"])
tokenizer = T.PreTrainedTokenizerFast(tokenizer_object=pieces._tokenizer, pad_token="<pad>", eos_token="<eos>")

for name in names:
    torch.manual_seed(0)
    auto_class, sizes = MODELS[name]
    config = T.AutoConfig.for_model(name, pad_token_id=0, bos_token_id=1, eos_token_id=1, **sizes if ON_GPU else TINY)
    with torch.device("cuda" if ON_GPU else "cpu"):
        auto_class.from_config(config, dtype=torch.bfloat16 if name == "llama" else torch.float32).save_pretrained(name)
    tokenizer.save_pretrained(name)
