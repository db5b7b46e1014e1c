"""Text to tokens and back: UTF-8 bytes, or a tokenizer that transformers loads."""

import dataclasses
import datetime
import hashlib
import json
import os
import re
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, cast

import numpy as np

from ..console import warn
from ..errors import UserError
from ..files import replacing, typed_path
from .tokenizer_json import in_version_1

if TYPE_CHECKING:
    import tokenizers
    import transformers

DEFINITION, SETTINGS, GENERATION = "tokenizer.json", "tokenizer_config.json", "generation_config.json"
FILES = (
    *(DEFINITION, SETTINGS, GENERATION, "special_tokens_map.json", "added_tokens.json"),
    *("chat_template.jinja", "additional_chat_templates/*.jinja"),
    *("tokenizer.model", "spiece.model", "vocab.json", "vocab.txt", "merges.txt"),  # Other loaders need these.
)
_PLAIN_CLASS = "PreTrainedTokenizerFast"  # Runs tokenizer.json as it is. Transformers 4 and 5 both know this name.
_CONVERTED_FROM = "converted_from_digest"  # A converted tokenizer.json keeps the digest that token files know it by.


@dataclasses.dataclass(frozen=True, eq=False)
class Tokenizer:
    """With no arguments, the tokenizer in which each byte is a token."""

    name: str = "bytes"
    digest: str = "bytes"  # Of tokenizer.json. Equal digests give each token the same meaning.
    vocab_size: int = 256
    end_of_text: int | None = None
    path: Path | None = None
    files: Mapping[str, bytes] = dataclasses.field(default_factory=dict, repr=False)
    pretrained: "transformers.PreTrainedTokenizerFast | None" = None
    backend: "tokenizers.Tokenizer | None" = None
    begin: tuple[int, ...] = ()  # The special tokens that the tokenizer puts before a text,
    end: tuple[int, ...] = ()  # and after it.
    separator: tuple[int, ...] = (10,)  # What goes between two documents, after `end`.
    date: datetime.date = dataclasses.field(default_factory=datetime.date.today)  # "Today" in a chat template.

    @property
    def class_name(self) -> str:
        return str(json.loads(self.files[SETTINGS])["tokenizer_class"]) if self.files else _PLAIN_CLASS

    def encode(self, texts: Sequence[str]) -> list[np.ndarray]:
        """Each text's tokens, with no special token added."""
        if self.backend is None:
            return [np.frombuffer(text.encode(), np.uint8) for text in texts]
        encoded = self.backend.encode_batch_fast(list(texts), add_special_tokens=False)
        return [np.array(encoding.ids, np.uint32) for encoding in encoded]

    def decode(self, tokens: Sequence[int]) -> str:
        if self.backend is None:
            return bytes(token for token in tokens if token < 256).decode(errors="replace")
        return self.backend.decode(list(tokens))

    def copy_to(self, folder: Path) -> None:
        """Makes this the only tokenizer in `folder`. Bytes have no files.

        This is not `save_pretrained`, which rewrites tokenizer.json and so changes the digest that token files hold,
        and in transformers 5 writes settings that transformers 4 cannot load.
        """
        for name, content in self.files.items():
            with replacing(folder / name) as file:
                file.write(content)
        for name in _file_names(folder) - self.files.keys():
            (folder / name).unlink()


def _file_names(folder: Path) -> set[str]:
    return {path.relative_to(folder).as_posix() for pattern in FILES for path in folder.glob(pattern)}


def _locate(name: str) -> Path:
    path = typed_path(name, "The tokenizer")
    # A path that is mistyped is not sent to the hub.
    is_local = not re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", name) or path.parts[0] == "runs"
    if path.exists() or path.suffix == ".json" or is_local:
        return path / DEFINITION if path.is_dir() else path
    import huggingface_hub

    return Path(huggingface_hub.snapshot_download(name, allow_patterns=[*FILES, "config.json"])) / DEFINITION


def _digest(definition: bytes) -> str:
    return hashlib.sha256(definition.replace(b"\r\n", b"\n")).hexdigest()[:16]


def _read_files(path: Path) -> dict[str, bytes]:
    """The files beside the definition at `path`, made to stand alone: a copy of them loads as the same tokenizer."""
    paths = {name: path.parent / name for name in sorted(_file_names(path.parent))} | {DEFINITION: path}
    files = {name: source.read_bytes().removeprefix(b"\xef\xbb\xbf") for name, source in paths.items()}
    stated = json.loads(files.get(SETTINGS, "{}"))
    settings, definition = dict(stated), json.loads(files[DEFINITION])
    if definition.get("version") == "2.0":
        settings[_CONVERTED_FROM] = _digest(files[DEFINITION])
        files[DEFINITION] = json.dumps(in_version_1(definition), ensure_ascii=False).encode()
    # With no class, a loader takes the model's, whose rules replace the file's. A repository's own code is never run.
    if settings.pop("auto_map", None) or settings.get("tokenizer_class") in (None, "TokenizersBackend"):
        settings["tokenizer_class"] = _PLAIN_CLASS
    for key in (key for key, token in stated.items() if key.endswith("_token") and isinstance(token, dict)):
        settings[key] = {"__type": "AddedToken"} | stated[key]  # Transformers refuses a token that lacks its type.
    if settings != stated:
        files[SETTINGS] = json.dumps(settings, indent=2).encode()
    generation, model = json.loads(files.get(GENERATION, "{}")), path.with_name("config.json")
    if not settings.get("eos_token") and generation.get("eos_token_id") is None and model.exists():
        end = json.loads(model.read_bytes()).get("eos_token_id")
        files |= {GENERATION: json.dumps(generation | {"eos_token_id": end}).encode()} if end is not None else {}
    return files


def _from_files(files: Mapping[str, bytes]) -> "transformers.PreTrainedTokenizerFast":
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")  # Or the import says that torch is missing.
    from transformers import AutoTokenizer

    with tempfile.TemporaryDirectory() as folder:
        Tokenizer(files=files).copy_to(Path(folder))
        return cast(
            "transformers.PreTrainedTokenizerFast", AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        )


def _end_in_generation_config(files: Mapping[str, bytes], vocab_size: int) -> int | None:
    end = json.loads(files.get(GENERATION, "{}")).get("eos_token_id")
    end = next(iter(end), None) if isinstance(end, list) else end
    if end is not None and not (type(end) is int and 0 <= end < vocab_size):
        warn(f"The model's eos_token_id is {end!r}, which the tokenizer lacks. A line break parts documents.")
        return None
    return end


def _with_special_tokens(tokenizer: Tokenizer, backend: "tokenizers.Tokenizer") -> Tokenizer:
    """Finds `begin`, `end` and `separator` from what the tokenizer does to a sample."""

    def ids(text: str, special: bool = False) -> tuple[int, ...]:
        return tuple(backend.encode(text, add_special_tokens=special).ids)

    bare, whole, line = ids("a b 1 ."), ids("a b 1 .", special=True), ids("a b 1 .\n")
    start = max(at for at in range(len(whole) - len(bare) + 1) if whole[at : at + len(bare)] == bare)
    begin, end = whole[:start], whole[start + len(bare) :]
    if tokenizer.end_of_text is not None:
        separator: tuple[int, ...] = () if tokenizer.end_of_text in end else (tokenizer.end_of_text,)
    else:  # Encoded alone, a line break could get the space that SentencePiece puts at the start of a text.
        separator = line[len(bare) :] if line[: len(bare)] == bare else ids("\n")
    return dataclasses.replace(tokenizer, begin=begin, end=end, separator=separator)


def _load(name: str) -> Tokenizer:
    files = _read_files(path := _locate(name))
    pretrained = _from_files(files)
    backend = pretrained.backend_tokenizer
    backend.no_truncation()
    backend.no_padding()
    vocab_size, end = max(backend.get_vocab().values()) + 1, pretrained.eos_token_id
    tokenizer = Tokenizer(
        name=name,
        digest=json.loads(files[SETTINGS]).get(_CONVERTED_FROM) or _digest(files[DEFINITION]),
        vocab_size=vocab_size,
        end_of_text=_end_in_generation_config(files, vocab_size) if end is None else end,
        path=path,
        files=files,
        pretrained=pretrained,
        backend=backend,
    )
    return _with_special_tokens(tokenizer, backend)


def load_tokenizer(name: str | None) -> Tokenizer:
    """`name` is a tokenizer.json, a folder that holds one, or a hub name. None and "bytes" mean UTF-8 bytes."""
    if name is None or name.lower() == "bytes":
        return Tokenizer()
    try:
        return _load(name)
    except UserError:
        raise
    except Exception as error:  # The hub's client, transformers and the Rust parser share no narrower class.
        raise UserError(
            f"Cannot load the tokenizer {name!r}: {(str(error).splitlines() or [type(error).__name__])[0]}\n"
            "Give a tokenizer.json, a folder that holds one, or a hub name."
        ) from error
