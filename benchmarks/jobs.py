"""Whole jobs, as people run them: every batch is new, and text comes in uneven lengths.

Each function returns a `Job`. Weights are random; sizes are those of well-known public models.
A job is timed over batches that no variant has seen, after each has been warmed on other batches.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
import transformers as T

DEVICE = "cuda"


@dataclass
class Job:
    model: torch.nn.Module
    run: Callable[[dict[str, Any]], Any]  # one iteration on one batch
    draw: Callable[..., dict[str, Any]]  # a new batch; `multiple` rounds a padded length up, as an expert would
    optimizer: torch.optim.Optimizer | None = None


def _built(make, dtype=torch.bfloat16):
    with torch.device(DEVICE):
        return make().to(dtype)


def _lengths(count, median, longest):
    return (median * (0.6 * torch.randn(count)).exp()).clamp(8, longest).long()


def _texts(vocab, batch, median, longest, side="right", multiple=1):
    """Log-normal lengths, padded to the longest of the batch, as a tokenizer or a collator does."""
    return _padded(vocab, _lengths(batch, median, longest), longest, side, multiple)


def _padded(vocab, lengths, longest, side, multiple):
    width = -(-int(lengths.max()) // multiple) * multiple
    mask = (torch.arange(width) < lengths[:, None]).long()
    mask = mask.flip(1) if side == "left" else mask
    ids = torch.randint(3, vocab, (len(lengths), int(longest) + multiple))[:, :width] * mask
    return {"input_ids": ids.to(DEVICE), "attention_mask": mask.to(DEVICE)}


def _dialogues(vocab, batch, median, longest, multiple=1):
    """The loss leaves out the padding and the prompt, which is the first 40% of each text."""
    texts = _texts(vocab, batch, median, longest, multiple=multiple)
    mask = texts["attention_mask"]
    answer = mask.bool() & (mask.cumsum(1) > 0.4 * mask.sum(1, keepdim=True))
    return texts | {"labels": texts["input_ids"].masked_fill(~answer, -100)}


def _trained(model, draw, loss_of=lambda model, batch: model(**batch).loss):
    """What the transformers Trainer does with bf16=True: autocast, clipping and fused AdamW."""
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(parameters, lr=2e-5, fused=True)

    def run(batch):
        with torch.autocast(DEVICE, torch.bfloat16):
            loss = loss_of(model, batch)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(parameters, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return Job(model.train(), run, draw, optimizer)


def _generating(model, draw, tokens, **options):
    def run(batch):
        return model.generate(**batch, max_new_tokens=tokens, min_new_tokens=tokens, **options)

    return Job(model.eval(), run, draw)


def _llama_1b(**more):
    sizes = {"hidden_size": 2048, "intermediate_size": 8192, "num_attention_heads": 32, "num_key_value_heads": 8}
    config = T.LlamaConfig(num_hidden_layers=16, vocab_size=128256, tie_word_embeddings=True, **sizes, **more)
    return _built(lambda: T.LlamaForCausalLM(config))


def _qwen3_600m(dtype, **more):
    sizes = {"hidden_size": 1024, "intermediate_size": 3072, "num_attention_heads": 16, "num_key_value_heads": 8}
    config = T.Qwen3Config(num_hidden_layers=28, head_dim=128, tie_word_embeddings=True, **sizes, **more)
    return _built(lambda: T.Qwen3ForCausalLM(config), dtype)


def _qwen3_moe(**more):
    """Two layers of Qwen3-30B-A3B, with a small vocabulary so that the experts stay most of the work."""
    sizes = {"hidden_size": 2048, "num_attention_heads": 32, "num_key_value_heads": 4, "head_dim": 128}
    experts = {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768}
    config = T.Qwen3MoeConfig(num_hidden_layers=2, vocab_size=16384, **sizes, **experts, **more)
    return _built(lambda: T.Qwen3MoeForCausalLM(config))


def lora_base():
    return _llama_1b(use_cache=False)


def lora_job(adapted):
    return _trained(adapted, lambda multiple=1: _dialogues(128256, 8, 256, 768, multiple))


def lora_sft():
    import peft

    lora = peft.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM")
    return lora_job(peft.get_peft_model(lora_base(), lora))


def full_sft():
    """Float32 weights under autocast."""
    model = _qwen3_600m(torch.float32, use_cache=False)
    return _trained(model, lambda multiple=1: _dialogues(151936, 8, 256, 768, multiple))


def classifier_finetune():
    def draw(multiple=1):
        return _texts(30522, 32, 128, 512, multiple=multiple) | {"labels": torch.randint(2, (32,)).to(DEVICE)}

    return _trained(_built(lambda: T.BertForSequenceClassification(T.BertConfig()), torch.float32), draw)


def vit_finetune():
    def draw(multiple=1):
        return {
            "pixel_values": torch.randn(64, 3, 224, 224, device=DEVICE),
            "labels": torch.randint(100, (64,)).to(DEVICE),
        }

    return _trained(_built(lambda: T.ViTForImageClassification(T.ViTConfig(num_labels=100)), torch.float32), draw)


def moe_train():
    def draw(multiple=1):
        ids = torch.randint(16384, (4, 2048), device=DEVICE)
        return {"input_ids": ids, "labels": ids}

    return _trained(_qwen3_moe(use_cache=False), draw)


class _MeanPooled(torch.nn.Module):
    """An encoder and its pooling in one module, as in sentence-transformers."""

    def __init__(self, encoder):
        super().__init__()
        self.encoder = encoder

    def forward(self, input_ids, attention_mask):
        states, mask = self.encoder(input_ids, attention_mask).last_hidden_state, attention_mask[..., None]
        return torch.nn.functional.normalize((states * mask).sum(1) / mask.sum(1))


def embed():
    """Texts in the order they arrive, as a server gets them."""
    model = _built(lambda: _MeanPooled(T.BertModel(T.BertConfig(), add_pooling_layer=False)))
    run = torch.no_grad()(lambda batch: model(**batch))
    return Job(model.eval(), run, lambda multiple=1: _texts(30522, 64, 128, 512, multiple=multiple))


def chat_one():
    model = _qwen3_600m(torch.bfloat16)
    return _generating(
        model, lambda multiple=1: _texts(151936, 1, 200, 1024, "left", multiple), 64, do_sample=False, pad_token_id=0
    )


def chat_batch():
    def draw(multiple=1):
        return _texts(128256, 32, 200, 1024, "left", multiple)

    return _generating(_llama_1b(), draw, 64, do_sample=True, temperature=0.7, top_p=0.9, top_k=0, pad_token_id=0)


def transcribe():
    """Whisper large-v3-turbo: a deep encoder and four decoder layers."""
    sizes = {
        "d_model": 1280,
        "encoder_ffn_dim": 5120,
        "decoder_ffn_dim": 5120,
        "num_mel_bins": 128,
        "vocab_size": 51866,
    }
    depth = {"encoder_layers": 32, "decoder_layers": 4, "encoder_attention_heads": 20, "decoder_attention_heads": 20}
    model = _built(lambda: T.WhisperForConditionalGeneration(T.WhisperConfig(**sizes, **depth)))

    def draw(multiple=1):
        return {"input_features": torch.randn(8, 128, 3000, device=DEVICE, dtype=torch.bfloat16)}

    return _generating(model, draw, 64, do_sample=False)


def denoise_unet():
    """One guided step of Stable Diffusion 1.5, on four images."""
    import diffusers

    model = _built(lambda: diffusers.UNet2DConditionModel(sample_size=64, cross_attention_dim=768))

    def draw(multiple=1):
        noise = {"sample": torch.randn(8, 4, 64, 64), "encoder_hidden_states": torch.randn(8, 77, 768)}
        return {name: each.to(DEVICE, torch.bfloat16) for name, each in noise.items()} | {
            "timestep": torch.randint(1000, ()).to(DEVICE)
        }

    return Job(model.eval(), torch.no_grad()(lambda batch: model(**batch).sample), draw)


def denoise_dit():
    """One step of FLUX.1 at 1024 x 1024, with 2 of its 19 double blocks and 4 of its 38 single ones."""
    import diffusers

    model = _built(lambda: diffusers.FluxTransformer2DModel(num_layers=2, num_single_layers=4))
    grid = torch.cartesian_prod(torch.zeros(1), torch.arange(64.0), torch.arange(64.0))

    def draw(multiple=1):
        batch = {"hidden_states": torch.randn(1, 4096, 64), "encoder_hidden_states": torch.randn(1, 512, 4096)}
        batch |= {
            "pooled_projections": torch.randn(1, 768),
            "timestep": torch.rand(1),
            "img_ids": grid,
            "txt_ids": torch.zeros(512, 3),
        }
        return {name: each.to(DEVICE, torch.bfloat16) for name, each in batch.items()}

    return Job(model.eval(), torch.no_grad()(lambda batch: model(**batch).sample), draw)


def hybrid_prefill():
    """Eight layers of Mamba-2 1.3B: the mixer of Nemotron-H. No extra kernel package is installed."""
    config = T.Mamba2Config(
        hidden_size=2048, num_heads=64, n_groups=1, num_hidden_layers=8, vocab_size=50288, use_cache=False
    )
    model = _built(lambda: T.Mamba2ForCausalLM(config))

    def draw(multiple=1):
        return {"input_ids": torch.randint(50288, (1, 1024), device=DEVICE)}

    return Job(model.eval(), torch.no_grad()(lambda batch: model(**batch).logits), draw)


def embed_sorted():
    """A batch from 4,096 texts that were sorted by length, as sentence-transformers sorts them."""

    def draw(multiple=1):
        batches = _lengths(4096, 128, 512).sort().values.view(-1, 64)
        return _padded(30522, batches[torch.randint(len(batches), ())], 512, "right", multiple)

    return replace(embed(), draw=draw)


def lora_sft_checkpointed():
    """With gradient checkpointing, as TRL turns it on."""
    job = lora_sft()
    job.model.gradient_checkpointing_enable({"use_reentrant": False})
    return job


def _causal_lm(config):
    """Built in 16 bits from the start, as `from_pretrained` does it: float32 would need twice the memory."""
    with torch.device(DEVICE):
        return T.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)


def _chat(model, batch):
    def draw(multiple=1):
        return _texts(model.config.vocab_size, batch, 200, 1024, "left", multiple)

    return _generating(model, draw, 64, do_sample=False, pad_token_id=0)


@torch.no_grad()
def llama_8b():
    """With unit embeddings, and each branch's last layer scaled by the depth as in GPT-2.

    As transformers starts it, the model is chaotic where trained ones are not: even FP8 would change its logits by 30%.
    """
    sizes = {"hidden_size": 4096, "intermediate_size": 14336, "num_attention_heads": 32, "num_key_value_heads": 8}
    model = _causal_lm(T.LlamaConfig(num_hidden_layers=32, vocab_size=128256, max_position_embeddings=8192, **sizes))
    model.model.embed_tokens.weight.normal_()
    for layer in model.model.layers:
        for last in (layer.self_attn.o_proj, layer.mlp.down_proj):
            last.weight /= (2 * len(model.model.layers)) ** 0.5
    return model


def chat_8b_1(model=None):
    return _chat(model or llama_8b(), 1)


def chat_8b_8(model=None):
    return _chat(model or llama_8b(), 8)


def chat_8b_64(model=None):
    return _chat(model or llama_8b(), 64)


def chat_moe():
    """Six layers of Qwen3-30B-A3B, with a small vocabulary so that the head stays a small part of the work."""
    sizes = {"hidden_size": 2048, "num_attention_heads": 32, "num_key_value_heads": 4, "head_dim": 128}
    experts = {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768, "norm_topk_prob": True}
    return _chat(_causal_lm(T.Qwen3MoeConfig(num_hidden_layers=6, vocab_size=16384, **sizes, **experts)), 1)


def chat_hybrid():
    """Qwen3.5-2B: three gated delta layers to each of attention. No extra kernel package is installed."""
    sizes = {"hidden_size": 2048, "intermediate_size": 6144, "num_attention_heads": 8, "num_key_value_heads": 2}
    config = T.Qwen3_5TextConfig(num_hidden_layers=24, linear_num_value_heads=16, tie_word_embeddings=True, **sizes)
    return _chat(_causal_lm(config), 8)


TRAINING = (lora_sft, lora_sft_checkpointed, full_sft, classifier_finetune, vit_finetune, moe_train)
ON_ONE_MODEL = (chat_8b_1, chat_8b_8, chat_8b_64)  # each can be given another's
GENERATING = (chat_one, chat_batch, transcribe, chat_8b_1, chat_8b_8, chat_8b_64, chat_moe, chat_hybrid)
INFERENCE = (embed, embed_sorted, denoise_unet, denoise_dit, hybrid_prefill, *GENERATING)
