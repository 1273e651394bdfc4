"""An ordinary TRL script: LoRA with `SFTTrainer`'s defaults, which include gradient checkpointing and autocast."""

import argparse
import tempfile

import torch
from datasets import load_dataset
from peft import LoraConfig
from transformers import set_seed
from trl import SFTConfig, SFTTrainer

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model", help="a folder, or a name on the Hub")
parser.add_argument("texts", help="JSON lines, each with a `text`")
parser.add_argument("--steps", type=int, default=300)
options = parser.parse_args()

set_seed(0)
with tempfile.TemporaryDirectory() as folder:
    SFTTrainer(
        model=options.model,
        args=SFTConfig(folder, max_steps=options.steps, save_strategy="no", use_cpu=not torch.cuda.is_available()),
        train_dataset=load_dataset("json", data_files=options.texts, split="train").select_columns("text"),
        peft_config=LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM"),
    ).train()
