"""An ordinary transformers Trainer script, which fine-tunes an encoder on texts of uneven lengths."""

import argparse
import tempfile

import torch
from datasets import load_dataset
from transformers import AutoModelForSequenceClassification, AutoTokenizer, Trainer, TrainingArguments, set_seed

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model", help="a folder, or a name on the Hub")
parser.add_argument("texts", help="JSON lines, each with a `text` and a `label` of 0 or 1")
parser.add_argument("--steps", type=int, default=300)
options = parser.parse_args()

set_seed(0)
tokenizer = AutoTokenizer.from_pretrained(options.model)
model = AutoModelForSequenceClassification.from_pretrained(options.model)
dataset = load_dataset("json", data_files=options.texts, split="train")
dataset = dataset.map(lambda rows: tokenizer(rows["text"], truncation=True, max_length=512), batched=True)

with tempfile.TemporaryDirectory() as folder:
    arguments = TrainingArguments(
        output_dir=folder,
        max_steps=options.steps,
        per_device_train_batch_size=32,
        bf16=torch.cuda.is_available(),
        logging_steps=20,
        save_strategy="no",
    )
    Trainer(model=model, args=arguments, train_dataset=dataset, processing_class=tokenizer).train()
