"""What older versions stored, in today's format. It is upgraded here as it is opened, so other code knows one format.

Format 1 is that of fp8jax 0.1.0. Its early runs know their tokens by a sample, the "fingerprint", and have no stages.
Its later runs have a digest of every token, and list their files in tokens/.
"""

import hashlib
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from .config import Config, flatten

if TYPE_CHECKING:
    from .data.windows import Corpus

FORMAT = 2

Json = dict[str, Any]

_FAST = "precision.fast_accumulation"
_DATA_KEYS = ("data.path", "data.val_path", "data.tokenizer", "data.text_field")

# Never edit an entry of either table: stored runs rely on them. A new config key needs no entry, unless its default
# is not what older runs did.
_FORMAT_1_DEFAULTS: Json = json.loads(Path(__file__).with_name("format_1_defaults.json").read_bytes())
_FORMAT_1_LORA: Json = {"lora.quantize_kept_layers": True}


def run_record(stored: Json) -> Json:
    """The contents of a run.json. Its "config" and its "defaults" get every key that a config has today."""
    record = dict(stored)
    if record["format"] == 1:
        defaults = _FORMAT_1_DEFAULTS | (_FORMAT_1_LORA if record["config"].get("lora.rank") else {})
        defaults |= {"precision.tune": "off"}
        record.pop("tokenizing", None)
        if record["config"].get(_FAST) is None:  # That stood for the recipe's own choice, which has since changed.
            record["config"] = record["config"] | {_FAST: ["forward"]}
            defaults |= {_FAST: ["forward"]}
        # Until the run is seen to get its tokens from today's rules, "format_1_tokens" holds its fingerprint.
        record |= {"format": FORMAT, "defaults": defaults, "format_1_tokens": record.pop("data", None)}
    defaults = flatten(Config()) | record.get("defaults", {})
    return (
        {"digest": None, "tokens": {}, "stages": []}
        | record
        | {"defaults": defaults, "config": defaults | record["config"]}
    )


def _fingerprint(corpus: "Corpus", seq_len: int) -> str | None:
    from .data.windows import Windows

    if not (windows := Windows(corpus, seq_len + 1, mask_documents=False)).count:
        return None
    sample = np.linspace(0, windows.count - 1, 256).astype(np.int64)
    digest = hashlib.sha256(b"".join(windows.read(part).tokens.tobytes() for part in np.split(sample, 32)))
    return f"{windows.tokens}-{digest.hexdigest()[:16]}"


def has_same_tokens(record: Json, digest: str, corpora: Sequence["Corpus"]) -> bool:
    """Whether `corpora`, of the given `digest`, are what the run has been trained on."""
    if record["digest"] is not None:
        return bool(record["digest"] == digest)
    return [record.get("format_1_tokens")] == [
        _fingerprint(corpus, record["config"]["data.seq_len"]) for corpus in corpora
    ]


def may_tokenize_otherwise(record: Json, config: Config) -> bool:
    """Whether the run's own command, on unchanged files, may give other tokens today than when the run began.

    Bytes have not changed, but tokenizers have, and validation files are now left out of the training data.
    """
    before, now, data = record["config"], flatten(config), config.data
    is_own_command = all(before[key] == now[key] for key in _DATA_KEYS)
    tokenizes = data.tokenizer and not (data.paths and all(path.endswith((".npy", ".bin")) for path in data.paths))
    return bool(record.get("format_1_tokens") and is_own_command and (tokenizes or data.val_path))


def unlisted_token_files(record: Json, cache: Path) -> list[Path]:
    """An early run does not say which file in `cache` holds its corpus, so the fingerprint must tell."""
    from .data.token_files import open_tokens
    from .data.windows import Corpus

    for path in sorted(cache.glob("*.npy")) if record["digest"] is None else ():
        corpus = Corpus(name=path.name, files=[open_tokens(path, None, record["config"]["model.vocab_size"])])
        if has_same_tokens(record, "", [corpus]):
            return [path]
    return []


def data_position(stored: Mapping[str, Any], step: int, before: Config, corpora: Sequence["Corpus"]) -> Json:
    """A checkpoint's note of its stage, and of the places in the data. `before` is the checkpoint's config."""
    from .data.dataset import first_place
    from .data.windows import Windows

    if "format" in stored:
        return dict(stored)
    stage = stored.get("stage", {"number": 1, "start": 0, "schedule_start": 0, "places": {}})
    places = dict(stored.get("places", {}))
    for corpus in () if "places" in stored else corpora:
        if _fingerprint(corpus, before.data.seq_len) == stored["fingerprint"]:
            held_out = first_place(windows := Windows(corpus, before.data.seq_len + 1), before).held_out
            taken, epoch = step * before.data.batch_size, len(windows.split_at(held_out)[0])
            places[corpus.digest] = {"held_out": held_out, "taken": taken, "epoch": epoch}
    return {"format": FORMAT, "stage": stage | {"mixes_in_order": True}, "places": places}
