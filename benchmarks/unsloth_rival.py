"""`lora_sft` on Unsloth's model, on the same batches: padded, and padding-free as its trainer collates them.

It patches transformers as it is imported, so it needs a process of its own. The faster form goes to results/jobs.json.
"""

import argparse
import os
import tempfile

OFFLINE = {"HF_HUB_OFFLINE": "1", "UNSLOTH_DISABLE_STATISTICS": "1", "UNSLOTH_AUTO_INSTALL": "0"}


def padding_free(batch):
    """The collator's work, which is not timed. No first token has a label, since each text starts with a prompt."""
    mask = batch["attention_mask"].bool()
    joined = {name: batch[name][mask][None] for name in ("input_ids", "labels")}
    return joined | {"position_ids": mask.nonzero()[None, :, 1], "packed_seq_lengths": mask.sum(1).int()}


def adapted_model(folder):
    from unsloth import FastLanguageModel  # isort: skip  (before transformers)

    import jobs
    import torch
    from tokenizers import Tokenizer, models
    from transformers import PreTrainedTokenizerFast

    jobs.lora_base().save_pretrained(folder)
    special = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
    words = models.WordLevel({token: index for index, token in enumerate(special.values())}, "<unk>")
    PreTrainedTokenizerFast(tokenizer_object=Tokenizer(words), **special).save_pretrained(folder)
    model, _ = FastLanguageModel.from_pretrained(
        folder, 1024, torch.bfloat16, load_in_4bit=False, fix_tokenizer=False, use_gradient_checkpointing=False
    )
    return FastLanguageModel.get_peft_model(model, r=16, lora_alpha=32, use_gradient_checkpointing=False)


def measure(folder, count):
    model = adapted_model(folder)

    import jobs
    import run_jobs
    import torch

    torch.backends.cuda.enable_cudnn_sdp(False)  # else it pays for a cuDNN plan at each new length
    job, times_us = jobs.lora_job(model), {}
    padded = run_jobs.drawn(job, 0, count)
    for name, batches in {"padding-free": list(map(padding_free, padded)), "padded": padded}.items():
        losses = [job.run(batch) for batch in batches]
        times_us[name] = round(run_jobs.mean_us(job, batches), 1)
        print(f"Unsloth, {name}: {times_us[name]} µs a step, and a first loss of {losses[0]:.4f}", flush=True)
    if count >= run_jobs.TIMED_BATCHES:
        run_jobs.keep("lora_sft", {"rewritten": {"Unsloth": {"us": min(times_us.values()), "forms_us": times_us}}})


def main():
    parser = argparse.ArgumentParser(description="Time Unsloth on the lora_sft job.")
    parser.add_argument("--batches", type=int, default=20, help="to time; with fewer, nothing is saved")
    count = parser.parse_args().batches
    with tempfile.TemporaryDirectory() as folder:
        os.environ |= OFFLINE | {"UNSLOTH_COMPILE_LOCATION": f"{folder}/compiled"}
        measure(f"{folder}/model", count)


if __name__ == "__main__":
    main()
