"""Reads a model's config from a file, a folder or the hub. No weights are fetched and no remote code runs."""

import contextlib
import json
import os
import re
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

from ceiling_scout.utils.errors import ScoutError, require
from ceiling_scout.utils.files import MIB, read_text
from ceiling_scout.utils.text import did_you_mean
from ceiling_scout.utils.user_code import describe_failure

MAX_CONFIG_BYTES = 16 * MIB
MAX_LAYERS = 1024
MAX_EXPERTS = 4096

_HUB_ID = re.compile(r"(\w[\w.-]{0,95}/)?\w[\w.-]{0,95}(?<!\.json)", re.IGNORECASE)

# A model's, a pipeline's two, and that of a peft adapter, which is only named in a message.
_IN_A_FOLDER = ("config.json", "transformer/config.json", "unet/config.json", "adapter_config.json")

_MAIN_SIZES = ("hidden_size", "num_hidden_layers", "num_attention_heads", "intermediate_size", "vocab_size")

# These can name code to fetch, or depend on what is installed.
_IGNORED_KEYS = ("auto_map", "attn_implementation", "experts_implementation", "configuration_files")


class DiffusersConfig(NamedTuple):
    class_name: str
    fields: dict[str, Any]


def load_config(name: str) -> tuple[Any, list[str]]:
    """The config and notes on it. `name` is a config.json, a folder with one, or a hub id."""
    path = Path(name)
    if os.path.isdir(path):  # noqa: PTH112  (never raises)
        path = next((path / each for each in _IN_A_FOLDER if (path / each).is_file()), path / "config.json")
    elif _HUB_ID.fullmatch(name) and not path.exists():
        path = _download(name)
    fields = _parse(read_text(path, MAX_CONFIG_BYTES), name)
    if "_class_name" in fields:
        return DiffusersConfig(str(fields["_class_name"]), fields), []
    require("transformers", "transformers")

    import transformers  # slow, so only once the file has been read

    notes, model_type = [], str(fields.get("model_type", "")).strip().casefold()
    if model_type not in transformers.CONFIG_MAPPING and (known := _type_of_architecture(fields)):
        notes.append(f"transformers has no model type {model_type!r}. By its `architectures` it is built as {known}.")
        model_type = known
    fields["model_type"] = model_type
    if model_type not in transformers.CONFIG_MAPPING:
        raise ScoutError(
            f"transformers {transformers.__version__} has no model type {model_type!r}, and a model's own code is "
            f"never run.{did_you_mean(model_type, transformers.CONFIG_MAPPING.keys())} Upgrade transformers, or build "
            "the model in a function and give FILE.py:FUNC."
        )
    with tempfile.TemporaryDirectory() as folder:  # from_pretrained knows the older spellings; it wants a clean file
        Path(folder, "config.json").write_text(json.dumps(fields))
        try:
            config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
        except Exception as error:
            problem = describe_failure(error.__cause__ or error)
            raise ScoutError(f"{name} is not a valid {model_type} config ({problem}). Correct it.") from error
    # Some configs, such as T5's, overwrite this setting and leave it to the checkpoint to untie the head.
    # Beside a text_config it is often a leftover default.
    config.has_own_head = fields.get("tie_word_embeddings") is False and "text_config" not in fields
    return config, notes + _defaults_taken(config, fields)


def _type_of_architecture(fields: dict[str, Any]) -> str | None:
    import transformers

    names = fields.get("architectures")
    for name in names if isinstance(names, list) else ():
        if config_class := getattr(getattr(transformers, str(name), None), "config_class", None):
            return config_class.model_type
    return None


def _defaults_taken(config: Any, fields: dict[str, Any]) -> list[str]:
    """A size that is missing or misspelled would otherwise pass unnoticed, as that of some other model."""
    if config.get_text_config() is not config:  # published configs of several parts leave their defaults out
        return []
    keys = [config.attribute_map.get(key, key) for key in _MAIN_SIZES if key not in fields]
    taken = [f"{key} = {value}" for key in keys if key not in fields and (value := vars(config).get(key))]
    return [f"The config leaves these to transformers' defaults: {', '.join(taken)}."] if taken else []


def _download(hub_id: str) -> Path:
    require("huggingface_hub", "transformers")
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import RemoteEntryNotFoundError

    try:
        for each in _IN_A_FOLDER[:-1]:
            with contextlib.suppress(RemoteEntryNotFoundError):
                return Path(hf_hub_download(hub_id, each))
        return Path(hf_hub_download(hub_id, _IN_A_FOLDER[-1]))
    except Exception as error:
        raise ScoutError(
            f"{hub_id!r} is no file here, and the hub gave no config for it ({type(error).__name__}). Check the "
            "name and the connection, log in with `hf auth login` for a gated model, or give the path of a config.json."
        ) from error


def _parse(text: str, name: str) -> dict[str, Any]:
    try:
        fields = json.loads(text, object_hook=lambda table: _checked(table, name))
    except (ValueError, RecursionError) as error:
        raise ScoutError(f"{name} is not valid JSON ({error}). Give a model's config.json.") from error
    if isinstance(fields, dict) and "peft_type" in fields:
        raise ScoutError(_about_an_adapter(fields, name))
    if not isinstance(fields, dict) or fields.keys().isdisjoint(("model_type", "architectures", "_class_name")):
        raise ScoutError(f'{name} has no "model_type", so it is not a model\'s config. Give a config.json.')
    return fields


def _about_an_adapter(fields: dict[str, Any], name: str) -> str:
    base, rank = fields.get("base_model_name_or_path"), fields.get("r")
    named = f"its base model, {base!r}" if base and isinstance(base, str) else "its base model"
    message = f"{name} is a peft adapter, which holds no model. Give {named}: that costs the same once they are merged."
    is_lora = fields["peft_type"] == "LORA" and type(rank) is int
    return message + f" To predict training, with an adapter on each linear layer, add --lora {rank}." * is_lora


def _checked(table: dict[str, Any], name: str) -> dict[str, Any]:
    for key, value in table.items():
        limit = MAX_LAYERS if key.endswith(("layer", "layers")) else MAX_EXPERTS if key.endswith("experts") else None
        if limit and isinstance(value, int) and value > limit:
            raise ScoutError(f"{name} sets {key} to {value:,}; the limit is {limit:,}. Check the config.")
    return {key: value for key, value in table.items() if not key.endswith(_IGNORED_KEYS)}
