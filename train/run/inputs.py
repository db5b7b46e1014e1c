"""What a run trains on: its tokenizer and its tokens, which a resume must find unchanged."""

import itertools
import json
from typing import Any

from ..config import Config
from ..console import say, warn
from ..data.cache import corpus_digest, token_files
from ..data.corpus import MissingData
from ..data.dataset import Dataset
from ..data.token_files import open_tokens
from ..data.windows import Corpus
from ..errors import UserError
from ..parallel import hosts
from .folder import RunFolder
from .stage import Stage


class Inputs:
    """Takes the folder's lock. Process 0 tokenizes, and the others then read what it wrote."""

    def __init__(self, config: Config, folder: RunFolder) -> None:
        self._config, self._folder = config, folder
        self.tokenizer = folder.load_tokenizer(config.data.tokenizer)
        self.facts: dict[str, Any] = {"tokens": {}}  # For run.json.
        hosts.on_first(self._take_folder)
        hosts.on_each(lambda: None if hosts.is_first() else self._read())

    def dataset(self, stage: Stage) -> Dataset:
        return Dataset(self.corpora, self._config, self._validation, stage.places, stage.start)

    def _corpus(self, paths: list[str]) -> Corpus:
        config, folder, name = self._config, self._folder, ", ".join(paths) or "The default corpus"
        key = json.dumps([paths, config.data.tokenizer, config.data.text_field])
        try:
            files = token_files(paths, config, self.tokenizer, folder.tokens)
        except MissingData:
            if not (stored := folder.stored_tokens(key)):
                raise
            say(f"{name} is gone, so the run goes on with its tokens in {folder.tokens}.")
            files = [open_tokens(path, None, config.model.vocab_size) for path in stored]
        if all(file.path.parent == folder.tokens for file in files):
            self.facts["tokens"][key] = [file.path.name for file in files]
        return Corpus(name, files, corpus_digest(files, folder.tokens), self.tokenizer.end_of_text)

    def _read(self) -> None:
        data = self._config.data
        self.corpora = [self._corpus(paths) for paths in ([[p] for p in data.paths] if data.weights else [data.paths])]
        self._validation = [self._corpus([path]) for path in data.val_paths]

    def _take_folder(self) -> None:
        folder = self._folder
        folder.lock()
        folder.check_config(self._config, self.tokenizer)
        self._read()
        for first, second in itertools.combinations(self.corpora, 2):
            if first.digest == second.digest:
                raise UserError(f"{first.name} and {second.name} hold the same tokens. Name one, with both weights.")
        for trained, judged in itertools.product(self.corpora, self._validation):
            if {file.path for file in judged.files} & {file.path for file in trained.files}:
                warn(f"The validation set {judged.name} is also trained on, in {trained.name}.")
        self.facts["digest"] = "+".join(corpus.digest for corpus in (*self.corpora, *self._validation))
        # A later stage holds out what the first did, and so asks less of a corpus's length.
        is_first = self._config.stage == 1
        folder.check_data(self._config, self.dataset(Stage()).fingerprint() if is_first else None, self.facts["digest"])
