"""An ordinary Lightning script, which fine-tunes a language model on texts of uneven lengths."""

import argparse
import json
from pathlib import Path

import lightning as L
import torch
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, AutoTokenizer

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model", help="a folder, or a name on the Hub")
parser.add_argument("texts", type=Path, help="JSON lines, each with a `text`")
parser.add_argument("--steps", type=int, default=300)
options = parser.parse_args()


class LanguageModel(L.LightningModule):
    def __init__(self, name):
        super().__init__()
        self.model = AutoModelForCausalLM.from_pretrained(name).train()

    def training_step(self, batch):
        loss = self.model(**batch).loss
        self.log("train_loss", loss, prog_bar=True)
        return loss

    def validation_step(self, batch):
        self.log("validation_loss", self.model(**batch).loss, batch_size=len(batch["labels"]))

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), 5e-5)


def collate(texts):
    batch = tokenizer(texts, padding=True, truncation=True, max_length=512, return_tensors="pt")
    return {**batch, "labels": batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)}


L.seed_everything(0)
tokenizer = AutoTokenizer.from_pretrained(options.model)
tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
texts = [json.loads(line)["text"] for line in options.texts.read_text("utf-8").splitlines()]
trainer = L.Trainer(
    max_steps=options.steps,
    devices=1,
    precision="bf16-mixed" if torch.cuda.is_available() else "32-true",
    gradient_clip_val=1.0,
    logger=False,
    enable_checkpointing=False,
)
trainer.fit(
    LanguageModel(options.model),
    DataLoader(texts[32:], batch_size=16, shuffle=True, collate_fn=collate),
    DataLoader(texts[:32], batch_size=16, collate_fn=collate),
)
print(f"The last loss: {trainer.callback_metrics['train_loss']:.4f}")
