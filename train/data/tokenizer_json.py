"""A tokenizer.json of version 2.0, as tokenizers 1.0 saves it, in the version 1.0 that transformers can load.

fp8jax 0.1.0 installed tokenizers 1.0, so its runs can hold such files. A part that is not converted here reaches the
parser of version 1.0 as it is, and that refuses what it does not know.
"""

from typing import Any

Json = dict[str, Any]


def _without(entry: Json, *keys: str) -> Json:
    return {key: value for key, value in entry.items() if key not in keys}


def _component(part: Any) -> Any:
    """A normalizer, a pre-tokenizer or a decoder, or a list of them."""
    if isinstance(part, list):
        return [_component(entry) for entry in part]
    if not isinstance(part, dict):
        return part
    if isinstance(part.get("Regex"), dict):
        return {"Regex": part["Regex"]["pattern"]}
    defaults = {"behavior": "Isolated", "invert": False} if part.get("type") == "Split" else {}
    return defaults | {key: _component(value) for key, value in part.items()}


def _post_processor(processor: Json | None, names: dict[int, str]) -> Json | None:
    """Version 2.0 lists a template's special tokens by id, and version 1.0 by name."""
    if not processor or processor["type"] != "TemplateProcessing" or "special_tokens" in processor:
        return processor
    converted: Json = {"type": "TemplateProcessing", "single": [], "pair": [], "special_tokens": {}}
    for template in ("single", "pair"):
        for piece in processor.get(template) or ():
            name = piece.get("seq") or " ".join(tokens := [names[token] for token in piece["ids"]])
            kind = "Sequence" if "seq" in piece else "SpecialToken"
            converted[template].append({kind: {"id": name, "type_id": piece["type_id"]}})
            if "ids" in piece:
                converted["special_tokens"][name] = {"id": name, "ids": piece["ids"], "tokens": tokens}
    return converted


def in_version_1(definition: Json) -> Json:
    steps = [_component(definition["pre_tokenizer"])] if definition.get("pre_tokenizer") else []
    if spaces := definition.get("piece_normalizer"):
        metaspace = {"type": spaces["type"], "replacement": spaces["replacement"], "prepend_scheme": spaces["prepend"]}
        by_word = [{"type": "WhitespaceSplit"}] * (spaces.get("whitespace_match") == "any_unicode")
        steps = [*by_word, metaspace | {"split": False}, *steps]
    if definition["model"].get("byte_level"):
        steps.append({"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False})
    names = {token["id"]: token["content"] for token in definition["added_tokens"]}
    return _without(definition, "role_to_token", "piece_normalizer") | {
        "version": "1.0",
        "added_tokens": [_without(token, "control") for token in definition["added_tokens"]],
        "normalizer": _component(definition.get("normalizer")),
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": steps},
        "post_processor": _post_processor(definition.get("post_processor"), names),
        "decoder": _component(definition.get("decoder")),
        "model": _without(definition["model"], "byte_level"),
    }
