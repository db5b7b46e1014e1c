"""What a run trains on: its tokenizer and its tokens, which a resume must find unchanged."""

import dataclasses
import datetime
import itertools
import json
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from jax.experimental import multihost_utils

from .. import migrations
from ..config import Config
from ..console import say
from ..data.cache import corpus_digest, corpus_files, token_files
from ..data.corpus import MissingData, separated
from ..data.dataset import Dataset
from ..data.token_files import TokenFile, open_tokens
from ..data.windows import Corpus
from ..errors import UserError
from ..parallel import hosts
from .folder import RunFolder
from .stage import Stage


def _name(patterns: Sequence[str]) -> str:
    return ", ".join(patterns) or "The default corpus"


class Inputs:
    """Process 0 tokenizes, and the others then read what it wrote."""

    def __init__(self, config: Config, folder: RunFolder) -> None:
        self._config, self._folder, data = config, folder, config.data
        sources = [[path] for path in data.paths] if data.weights else [data.paths]
        self._source_count, self._patterns = len(sources), [*sources, *([path] for path in data.val_paths)]
        tokenizer = folder.load_tokenizer(config)
        day = multihost_utils.broadcast_one_to_all(np.int32(tokenizer.date.toordinal()))  # Hosts' clocks may differ.
        self.tokenizer = dataclasses.replace(tokenizer, date=datetime.date.fromordinal(int(day)))
        self.facts: dict[str, object] = {"date": self.tokenizer.date.isoformat()}  # For run.json.
        hosts.on_first(self._check_and_read)
        hosts.on_each(lambda: None if hosts.is_first() else self._read())

    def dataset(self, stage: Stage) -> Dataset:
        return Dataset(self.corpora, self._config, self.validation, stage.places, stage.start, stage.mixes_in_order)

    def _key(self, patterns: list[str]) -> str:
        """Under which run.json lists a corpus's files in tokens/."""
        return json.dumps([patterns, self._config.data.tokenizer, self._config.data.text_field])

    def _stored(self, patterns: list[str]) -> list[TokenFile]:
        paths = self._folder.stored_tokens(self._key(patterns))
        return [open_tokens(path, None, self._config.model.vocab_size) for path in paths]

    def _found(self, patterns: list[str]) -> list[Path]:
        """A corpus's files, or none if they are gone and the run has their tokens."""
        try:
            return corpus_files(patterns, self._folder.tokens)
        except MissingData:
            if not self._stored(patterns):
                raise
        say(f"{_name(patterns)} is gone, so the run goes on with its tokens in {self._folder.tokens}.")
        return []

    def _tokenized(self) -> list[list[TokenFile]]:
        found = [self._found(patterns) for patterns in self._patterns]
        found = separated(training=found[: self._source_count], validation=found[self._source_count :])
        return [
            token_files(paths, self._config, self.tokenizer, self._folder.tokens) if paths else self._stored(patterns)
            for patterns, paths in zip(self._patterns, found, strict=True)
        ]

    def _use(self, token_sets: list[list[TokenFile]]) -> bool:
        """Takes these files for the corpora. Returns whether they hold the tokens that the run has had so far."""
        cache, end, corpora, listed = self._folder.tokens, self.tokenizer.end_of_text, [], {}
        for patterns, files in zip(self._patterns, token_sets, strict=True):
            corpora.append(
                Corpus(name=_name(patterns), files=files, digest=corpus_digest(files, cache), end_of_text=end)
            )
            if all(file.path.parent == cache for file in files):
                listed[self._key(patterns)] = [file.path.name for file in files]
        self.corpora, self.validation = corpora[: self._source_count], corpora[self._source_count :]
        digest, record = "+".join(corpus.digest for corpus in corpora), self._folder.continued_record(self._config)
        self.facts |= {"tokens": listed, "digest": digest}
        return not record or migrations.has_same_tokens(record, digest, self.corpora)

    def _read(self) -> None:
        folder, record = self._folder, self._folder.continued_record(self._config)
        may_differ, refusal = bool(record) and migrations.may_tokenize_otherwise(record, self._config), None
        try:
            is_same = self._use(self._tokenized())
        except UserError as error:
            if not may_differ:
                raise
            is_same, refusal = False, error
        if not (is_same or may_differ):
            raise folder.other_tokens_error()
        if not is_same:
            cause = "This run began under an older fp8jax, and its data no longer gives the same tokens."
            if all(stored := [self._stored(patterns) for patterns in self._patterns]) and self._use(stored):
                say(f"{cause} It goes on with its own, in {folder.tokens}. A new stage would read the data again.")
                return
            if refusal:
                raise refusal
            self._use(self._tokenized())
            say(f"{cause} The old ones are not in {folder.tokens}, so it goes on as a new stage, on the new ones.")
        self.facts["format_1_tokens"] = None

    def _check_and_read(self) -> None:
        self._folder.check_config(self._config, self.tokenizer)
        self._read()
        for first, second in itertools.combinations(self.corpora, 2):
            if first.digest == second.digest:
                raise UserError(f"{first.name} and {second.name} hold the same tokens. Name one, with both weights.")
