"""Ten more architectures, as jobs: every batch is new. `run_jobs.py` times them.

Weights are random. Widths are those of public models, and most are cut to a few layers. On a CPU they are tiny.
"""

from itertools import pairwise

import jobs
import torch
import torch.nn.functional as F
import transformers as T
from jobs import Job, _built, _dialogues, _lengths, _texts, _trained
from torch import nn


def _sized(full, tiny):
    return full if jobs.DEVICE == "cuda" else tiny


def _transformer(width, heads, inner):
    width, heads, inner, layers = _sized((width, heads, inner, 4), (64, 2, 64, 2))
    return {"hidden_size": width, "num_attention_heads": heads, "intermediate_size": inner, "num_hidden_layers": layers}


def _text_sizes(batch):
    """The batch, the median length and the longest."""
    return _sized((batch, 128, 512), (3, 12, 24))


def _inferring(model, draw):
    return Job(model.eval(), torch.no_grad()(lambda batch: model(**batch)[0]), draw)


def _classes(count, batch):
    return torch.randint(count, (batch,)).to(jobs.DEVICE)


def _images(batch, side, dtype):
    shape = _sized((batch, 3, side, side), (2, 3, 32, 32))
    return {"pixel_values": torch.randn(shape, device=jobs.DEVICE, dtype=dtype)}


def _subgraph(dtype):
    """As a neighbour sampler gives them: each has its own numbers of nodes and edges."""
    nodes = int(_sized(40000, 40) * (0.8 + 0.4 * torch.rand(())))
    edges = torch.randint(nodes, (2, int(nodes * (9 + 2 * torch.rand(())))), device=jobs.DEVICE)
    return {"x": torch.randn(nodes, 128, device=jobs.DEVICE, dtype=dtype), "edge_index": edges}


def graphsage_train():
    from torch_geometric.nn import GraphSAGE

    def draw(multiple=1):
        graph = _subgraph(torch.float32)
        return graph | {"y": _classes(40, len(graph["x"]))}

    model = _built(lambda: GraphSAGE(128, _sized(256, 16), 3, 40, dropout=0.2), torch.float32)
    return _trained(model, draw, lambda model, each: F.cross_entropy(model(each["x"], each["edge_index"]), each["y"]))


def gat_infer():
    from torch_geometric.nn import GAT

    model = _built(lambda: GAT(128, _sized(256, 16), 3, heads=4), torch.float32)
    return Job(model.eval(), torch.no_grad()(lambda each: model(**each)), lambda multiple=1: _subgraph(torch.float32))


def regnet_train():
    """RegNetY: grouped convolutions, BatchNorm and squeeze-and-excitation."""
    sizes = _sized({"depths": [1, 1, 3, 1]}, {"depths": [1, 1], "hidden_sizes": [16, 32], "groups_width": 8})

    def draw(multiple=1):
        images = _images(32, 224, torch.float32)
        return images | {"labels": _classes(100, len(images["pixel_values"]))}

    config = T.RegNetConfig(num_labels=100, **sizes)
    return _trained(_built(lambda: T.RegNetForImageClassification(config), torch.float32), draw)


def segformer_infer():
    """SegFormer-B0."""
    config = T.SegformerConfig(num_labels=150, **_sized({}, {"depths": [1] * 4, "decoder_hidden_size": 32}))
    model = _built(lambda: T.SegformerForSemanticSegmentation(config))
    return _inferring(model, lambda multiple=1: _images(16, 512, torch.bfloat16))


def modernbert_rerank():
    """Rotary embedding, GeGLU, and local attention in two layers of three."""
    config = T.ModernBertConfig(num_labels=1, classifier_pooling="mean", **_transformer(768, 12, 1152))
    model = _built(lambda: T.ModernBertForSequenceClassification(config))
    return _inferring(model, lambda multiple=1: _texts(50000, *_text_sizes(64), multiple=multiple))


def deberta_finetune():
    """DeBERTa-v3, whose attention is written out, with scores for relative positions."""
    relative = {"relative_attention": True, "position_buckets": 256, "pos_att_type": ["p2c", "c2p"]}
    options = {
        "share_att_key": True,
        "position_biased_input": False,
        "vocab_size": 32000,
        **_transformer(768, 12, 3072),
    }
    config = T.DebertaV2Config(pooler_hidden_size=options["hidden_size"], **relative, **options)

    def draw(multiple=1):
        texts = _texts(32000, *_text_sizes(8), multiple=multiple)
        return texts | {"labels": _classes(2, len(texts["input_ids"]))}

    return _trained(_built(lambda: T.DebertaV2ForSequenceClassification(config), torch.float32), draw)


def gemma3_sft():
    """Four norms a layer, each scaled by one plus its weight; sliding windows; heads of 256."""
    vocab, options = _sized(32768, 128), _transformer(1152, 4, 6912) | {"head_dim": _sized(256, 32)}
    kinds = ["sliding_attention"] * (options["num_hidden_layers"] - 1) + ["full_attention"]
    options |= {"sliding_window": _sized(256, 8), "layer_types": kinds, "num_key_value_heads": 1, "use_cache": False}
    model = _built(lambda: T.Gemma3ForCausalLM(T.Gemma3TextConfig(vocab_size=vocab, **options)), torch.float32)
    return _trained(model, lambda multiple=1: _dialogues(vocab, *_text_sizes(4), multiple))


def bart_finetune():
    """Summaries: cross-attention, and a length of its own on each side."""
    vocab, width, heads, inner, layers = _sized((50265, 768, 12, 3072, 2), (128, 64, 2, 64, 1))
    sizes = {"layers": layers, "attention_heads": heads, "ffn_dim": inner}
    options = {f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in sizes.items()}
    config = T.BartConfig(vocab_size=vocab, d_model=width, use_cache=False, **options)

    def draw(multiple=1):
        batch, median, longest = _text_sizes(16)
        lengths = _lengths(batch, median // 4, longest // 2)  # first, so that rounding up changes neither side's
        texts = _texts(vocab, batch, median, longest, multiple=multiple)
        summaries = jobs._padded(vocab, lengths, longest, "right", multiple)
        return texts | {"labels": summaries["input_ids"].masked_fill(summaries["attention_mask"] == 0, -100)}

    return _trained(_built(lambda: T.BartForConditionalGeneration(config), torch.float32), draw)


def wav2vec2_infer():
    """Clips of about five seconds, through strided convolutions and then a transformer."""
    options = _transformer(768, 12, 3072) | _sized({}, {"conv_dim": [16] * 7, "num_conv_pos_embeddings": 16})
    config = T.Wav2Vec2Config(feat_extract_norm="layer", do_stable_layer_norm=True, **options)

    def draw(multiple=1):
        mask = _texts(4, *_sized((16, 250, 600), (3, 12, 24)), multiple=multiple)["attention_mask"]
        mask = mask.repeat_interleave(320, 1)  # samples a frame
        return {"input_values": torch.randn_like(mask, dtype=torch.bfloat16) * mask, "attention_mask": mask}

    return _inferring(_built(lambda: T.Wav2Vec2ForCTC(config)), draw)


class _Recommender(nn.Module):
    """DLRM: a table for each categorical feature, and the dot products of every pair of features."""

    def __init__(self, tables, rows, width=64):
        super().__init__()
        self.tables = nn.ModuleList(nn.EmbeddingBag(rows, width) for _ in range(tables))
        self.bottom, self.top = self._mlp(13, 512, 256, width), self._mlp(width + (tables + 1) ** 2, 1024, 512, 256)
        self.head = nn.Linear(256, 1)

    @staticmethod
    def _mlp(*widths):
        return nn.Sequential(*(each for pair in pairwise(widths) for each in (nn.Linear(*pair), nn.ReLU())))

    def forward(self, dense, sparse, clicks):
        x = self.bottom(dense)
        features = torch.stack([x, *(table(ids) for table, ids in zip(self.tables, sparse, strict=True))], 1)
        logits = self.head(self.top(torch.cat([x, (features @ features.mT).flatten(1)], 1)))
        return F.binary_cross_entropy_with_logits(logits[:, 0], clicks)


def dlrm_train():
    tables, rows, batch = _sized((16, 50000, 8192), (3, 50, 8))

    def draw(multiple=1):
        with torch.device(jobs.DEVICE):
            dense, sparse = torch.randn(batch, 13), torch.randint(rows, (tables, batch, 4))
            return {"dense": dense, "sparse": sparse, "clicks": torch.rand(batch).round()}

    return _trained(_built(lambda: _Recommender(tables, rows), torch.float32), draw, lambda model, each: model(**each))


JOBS = (
    *(graphsage_train, gat_infer, regnet_train, segformer_infer, modernbert_rerank),
    *(deberta_finetune, gemma3_sft, bart_finetune, wav2vec2_infer, dlrm_train),
)
