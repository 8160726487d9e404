"""Small random encoders, in folders as sentence-transformers publishes them."""

import json
import shutil
import string

import torch
import transformers
from safetensors.torch import save_file

from headrace.runtime.encoders.export import export

WIDTH, POSITIONS = 16, 40
WORDS = ["the", "mill", "river", "wheel", "query", "find", "turns", "The", "Mill", "café", "cafe"]
TEXTS = ["mill", "The Mill by the River", "café 12 水", "the wheel turns", "the mill turns " * 30]


def write_wordpiece(folder, **settings):
    folder.mkdir(parents=True, exist_ok=True)
    letters = [*string.ascii_letters, *string.digits, *":.,?"]
    pieces = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS, *letters]
    (folder / "vocab.txt").write_text("\n".join([*pieces, *(f"##{each}" for each in letters)]))
    tokenizer = transformers.BertTokenizerFast(
        str(folder / "vocab.txt"), do_lower_case=False, **settings
    )
    tokenizer.save_pretrained(folder)


def write_transformer(folder, architecture="BertModel", **settings):
    """With a WordPiece tokenizer, unless the folder has one."""
    if not (folder / "tokenizer.json").exists():
        write_wordpiece(folder)
    torch.manual_seed(0)
    sizes = {
        "vocab_size": 300,
        "hidden_size": WIDTH,
        "intermediate_size": 24,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "max_position_embeddings": POSITIONS,
    }
    kind = getattr(transformers, architecture)
    model = kind(kind.config_class(**sizes | settings))
    for name, parameter in model.named_parameters():
        parameter.data.normal_(1.0 if "norm.weight" in name.lower() else 0.0, 0.3)
    model.save_pretrained(folder)
    return folder


def with_graph(folder):
    """As a folder that is published with both safetensors and ONNX."""
    export(folder, folder.name, out := folder.with_name(f"{folder.name}-export"))
    shutil.move(out / "onnx", folder / "onnx")
    return folder


def publish(folder, *modules, transformer=None, model=None):
    """Adds sentence-transformers' files. A module is its class's name, and its settings."""
    listed = [("Transformer", "")]
    for index, (kind, settings) in enumerate(modules, 1):
        listed.append((kind, path := f"{index}_{kind}"))
        (folder / path).mkdir()
        if settings:
            (folder / path / "config.json").write_text(json.dumps(settings))
        if tensors := _tensors_of(kind, settings):
            save_file(tensors, folder / path / "model.safetensors")
    files = {
        "modules.json": [
            {
                "idx": at,
                "name": str(at),
                "path": path,
                "type": f"sentence_transformers.models.{kind}",
            }
            for at, (kind, path) in enumerate(listed)
        ],
        "sentence_bert_config.json": transformer,
        "config_sentence_transformers.json": model,
    }
    for name, content in files.items():
        if content:
            (folder / name).write_text(json.dumps(content))
    return folder


def pooling(*flags, **settings):
    """Each flag ends one of the older keys, such as pooling_mode_cls_token."""
    older = {f"pooling_mode_{each}": True for each in flags}
    return "Pooling", {"word_embedding_dimension": WIDTH, **older, **settings}


def dense(inputs, outputs, activation=None, **settings):
    named = {"activation_function": f"torch.nn.{activation}"} if activation else {}
    return "Dense", {"in_features": inputs, "out_features": outputs, **named, **settings}


NORMALIZE = "Normalize", None


def _tensors_of(kind, settings):
    if kind == "LayerNorm":
        return {f"norm.{name}": torch.randn(settings["dimension"]) for name in ("weight", "bias")}
    if kind != "Dense":
        return {}
    outputs, inputs = settings["out_features"], settings["in_features"]
    bias = {"linear.bias": torch.randn(outputs)} if settings.get("bias", True) else {}
    return {"linear.weight": (torch.randn(outputs, inputs) / 4).bfloat16()} | bias
