"""Fine-tune a pretrained model with LoRA on real text, in eager mode and with a plan, and compare the loss curves.

The texts are the paragraphs of Python's language reference, of uneven lengths. Each update sums the gradients of two
batches, weighted by their tokens as the Trainer does. A GPU runs it in bfloat16, and a CPU in float32.
Exits with 1 if, in any stretch of steps, the plan moves the loss by more than the seed does.
"""

import argparse
import json
import statistics
import sys
from pathlib import Path
from pydoc_data.topics import topics

import peft
import sharing  # noqa: F401  (the search then takes its turns)
import torch
import transformers as T
from harness import RESULTS, now

import ceiling_scout as cs
from ceiling_scout.hardware.measure import software_stack
from ceiling_scout.optimizer.install import plan_of
from ceiling_scout.schema.plan import KeptRemedy
from ceiling_scout.utils.files import write_atomically

STRETCHES, SEEDS, BATCH, ACCUMULATED = 10, (0, 1, 2), 8, 2
DEVICE, DTYPE = ("cuda", torch.bfloat16) if torch.cuda.is_available() else ("cpu", torch.float32)
PARAGRAPHS = sorted(
    {" ".join(part.split()) for text in topics.values() for part in text.split("\n\n") if len(part) > 80}
)


def collated(tokenizer, texts):
    batch = tokenizer(texts, padding=True, truncation=True, max_length=512, return_tensors="pt").to(DEVICE)
    return {**batch, "labels": batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)}


def train(options, seed, prepare=lambda *_: None):
    """The seed picks the adapters' first weights and the batches. Returns the losses, and the remedies at work."""
    tokenizer = T.AutoTokenizer.from_pretrained(options.model, padding_side="right")
    tokenizer.pad_token = tokenizer.eos_token
    model = T.AutoModelForCausalLM.from_pretrained(options.model, dtype=DTYPE, use_cache=False).to(DEVICE)
    torch.manual_seed(seed)
    lora = peft.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM")
    model = peft.get_peft_model(model, lora).train()
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(trained, 1e-3, fused=True)
    schedule = T.get_cosine_schedule_with_warmup(optimizer, options.steps // 15, options.steps)
    drawn = torch.randint(len(PARAGRAPHS), (options.steps, ACCUMULATED, BATCH)).tolist()
    groups = [[collated(tokenizer, [PARAGRAPHS[at] for at in batch]) for batch in group] for group in drawn]

    def step(group):
        tokens, total = sum((batch["labels"][:, 1:] != -100).sum() for batch in group), 0
        for batch in group:
            with torch.autocast(DEVICE, torch.bfloat16, enabled=DEVICE == "cuda"):
                loss = model(**batch, num_items_in_batch=tokens).loss
            loss.backward()
            total += loss.detach()
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
        return total

    plan = prepare(model, step, optimizer, groups)
    losses = torch.stack([step(group) for group in groups]).tolist()
    acted = [remedy.name for remedy in getattr(plan_of(model), "remedies", ()) if remedy.summary()]
    if plan:
        plan.undo()
    return losses, acted


def main():
    parser = argparse.ArgumentParser(description="Check that training with a plan follows eager's loss curve.")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name on the Hub, or a folder")
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--budget", type=float, default=180, metavar="SECONDS", help="for the search")
    parser.add_argument("--remedies", nargs="+", metavar="NAME", help="apply these, whether they gain or not")
    options = parser.parse_args()
    torch.backends.cuda.enable_cudnn_sdp(False)  # eager would pay for a cuDNN plan at each new length

    def planned(model, step, optimizer, groups):
        if not options.remedies:
            return cs.optimize(model, step, optimizer, batches=groups, budget_s=options.budget)
        plan = cs.optimize(model, step, optimizer, batches=groups[:1], budget_s=1e-9, quiet=True)
        plan.remedies = [KeptRemedy(name=name, change="", gain=None, error=0) for name in options.remedies]
        return cs.apply(model, plan, optimizer)

    ours, remedies = train(options, SEEDS[0], planned)
    if not remedies:
        sys.exit("The search kept no remedy, so there is nothing to compare. Raise --budget, or give --remedies.")
    eager, rows, stretch = [train(options, seed)[0] for seed in SEEDS], [], options.steps // STRETCHES
    for start in range(0, stretch * STRETCHES, stretch):
        found, *by_seed = (statistics.fmean(losses[start : start + stretch]) for losses in (ours, *eager))
        row = {"ours": found, "eager": by_seed[0], "seed_spread": max(by_seed) - min(by_seed)}
        rows.append({"case": f"{start + 1} to {start + stretch}"} | {key: round(x, 6) for key, x in row.items()})
        print(rows[-1])
    versions = software_stack(DEVICE)
    results = {
        "gpu": versions.pop("device"),
        "versions": versions,
        "command": "python benchmarks/loss_curve.py" + " --remedies NAME..." * bool(options.remedies),
        "measured": now(),
        "model": Path(options.model).name,
        "remedies": remedies,
        "rows": rows,
    }
    write_atomically(RESULTS / "loss_curve.json", json.dumps(results, indent=2) + "\n")
    sys.exit(not all(abs(row["ours"] - row["eager"]) <= row["seed_spread"] for row in rows))


if __name__ == "__main__":
    main()
