"""Batches of windows: mixed, shuffled, split from validation, prefetched to the devices, and resumable at any step."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import grain
import jax
import numpy as np
from grain.experimental import index_shuffle
from jax.sharding import Mesh, NamedSharding

from ..config import Config
from ..errors import UserError
from ..parallel.mesh import tokens_spec
from .batch import Batch
from .marks import most_documents
from .mixture import Mixture
from .windows import Corpus, Rows, Windows

_PREFETCHED_BATCHES = 4
_ENDLESS = 1 << 52  # Batches.


@dataclasses.dataclass(frozen=True)
class Place:
    """Where a run stands in one corpus."""

    held_out: int  # The first token that is kept for validation.
    taken: int = 0  # The windows that training has taken so far.
    epoch: int = 1  # The windows in one epoch.


def _too_short(windows: Windows, need: str) -> UserError:
    return UserError(
        f"{windows.corpus.name} is too short: its {windows.tokens:,} tokens make {windows.count} sequences of "
        f"{windows.length}, and {need}.\nGive more data, or lower data.batch_size or data.seq_len."
    )


def first_place(windows: Windows, config: Config) -> Place:
    """With no validation set of its own, a run holds out the end of each corpus."""
    data, tenth = config.data, windows.count // 10
    if data.val_path:
        return Place(windows.tokens)
    least, parts = (1, "one sequence") if data.weights else (data.batch_size, "one batch")
    if windows.count < 2 * least:
        raise _too_short(windows, f"{parts} for training and one for validation take {2 * least}")
    held = min(data.val_batches * data.batch_size, max(1, tenth // least) * least)
    return Place(windows.span(windows.count - held)[0])


class _Source:
    def __init__(self, windows: Windows, place: Place, seed: int) -> None:
        self.windows, self.held_out = windows, place.held_out
        training, self.validation = windows.split_at(place.held_out)
        if not training:
            raise _too_short(windows, "training takes one that is not held out")
        self.epoch = len(training)
        self.taken = place.taken * self.epoch // place.epoch  # Another sequence length keeps the share of an epoch.
        # Epoch e is shuffled with seed + e, which would give neighbouring seeds the same epochs.
        self._seed = int(np.random.SeedSequence(seed).generate_state(1)[0])

    def shuffled(self, start: int, stop: int) -> list[int]:
        """The windows at these positions. `index_shuffle` takes a third of the time of Grain's `shuffle`."""
        places = (divmod(self.taken + place, self.epoch) for place in range(start, stop))
        return [index_shuffle(index, self.epoch - 1, (self._seed + epoch) % 2**32, 4) for epoch, index in places]


class Dataset:
    """A batch depends on the seed and its index, not on the mesh or the hosts.

    `places` says, by digest, where each corpus stands at the batch of index `start`. A corpus not in it is new.
    """

    def __init__(
        self,
        corpora: Sequence[Corpus],
        config: Config,
        validation: Sequence[Corpus] = (),
        places: Mapping[str, Place] | None = None,
        start: int = 0,
        mixes_in_order: bool = False,
    ) -> None:
        data, self._places, self._start = config.data, dict(places or {}), start
        self._data, self._pieces, self._has_experts = data, config.mesh.context, config.model.experts > 0
        cut = [Windows(corpus, data.seq_len + 1, data.mask_documents) for corpus in (*corpora, *validation)]
        self._cut, self.is_masked = cut, any(windows.is_masked for windows in cut[: len(corpora)])
        self.sources = [
            _Source(of, self._places.get(of.corpus.digest) or first_place(of, config), config.seed)
            for of in cut[: len(corpora)]
        ]
        self._mixture = Mixture(data.weights or [1], mixes_in_order)
        self.shares = self._mixture.shares
        self.tokens = sum(source.windows.tokens for source in self.sources)
        self.cut_chats = sum(windows.cut_chats for windows in cut)
        sets = [(of, range(of.count)) for of in cut[len(corpora) :]]
        self._validation = sets or [(source.windows, source.validation) for source in self.sources]
        for windows, chosen in self._validation:
            if not chosen:
                raise _too_short(windows, "validation takes one" if sets else "none is held out. Set data.val_path")

    def most_documents(self) -> int | None:
        """In one sequence, of training or of validation. None if a file does not list where its documents start."""
        files = [(windows, file) for windows in self._cut for file in windows.corpus.files]
        if any(windows.is_masked and not file.mark_count for windows, file in files):
            return None
        return max(most_documents(file.marks, windows.length) if file.mark_count else 1 for windows, file in files)

    def typical_documents(self) -> np.ndarray:
        """[1, seq_len]: the document of each token, in a sequence with about the median number of documents."""
        source = next(source for source in self.sources if source.windows.is_masked)
        documents = source.windows.read(np.array(source.shuffled(0, 15))).documents()[:, :-1]
        return documents[np.argsort(documents[:, -1] - documents[:, 0])[len(documents) // 2]][None]

    def _counts(self, index: int) -> list[int]:
        """How many windows each source has given before the batch `index`: its share, to within rounding."""
        return self._mixture.counts((index - self._start) * self._data.batch_size)

    def places(self, index: int) -> dict[str, Place]:
        """Where each corpus stands before the batch `index`. A corpus that has left the mixture keeps its place."""
        return self._places | {
            source.windows.corpus.digest: Place(source.held_out, source.taken + count, source.epoch)
            for source, count in zip(self.sources, self._counts(index), strict=True)
        }

    def epochs(self, index: int) -> dict[str, float]:
        counts = zip(self.sources, self._counts(index), strict=True)
        return {source.windows.corpus.name: (source.taken + count) / source.epoch for source, count in counts}

    def _on_devices(self, parts: Sequence[tuple[Windows, Sequence[int]]], mesh: Mesh, is_partial: bool) -> Batch:
        """The windows of `parts`, and padding up to a batch. `is_partial` says whether a target may not count."""
        data, pieces = self._data, self._pieces
        length = data.seq_len // pieces

        @functools.cache
        def read(start: int, stop: int) -> Rows:
            rows, first = Rows.empty(stop - start, data.seq_len + 1), 0
            for windows, chosen in parts:
                if wanted := chosen[max(start - first, 0) : max(stop - first, 0)]:
                    for whole, part in zip(rows, windows.read(np.array(wanted)), strict=True):
                        whole[max(first - start, 0) :][: len(wanted)] = part
                first += len(chosen)
            return rows

        def placed(of: Callable[[Rows], np.ndarray], width: int) -> jax.Array:
            # This runs for this host's shards only, so each host reads its own share.
            def shard(index: Any) -> np.ndarray:
                start, stop, _ = index[0].indices(data.batch_size * pieces)
                group, piece = divmod(start // (size := stop - start), pieces)
                return of(read(group * size, (group + 1) * size))[:, piece * length :][:, :width]

            sharding = NamedSharding(mesh, tokens_spec(mesh))
            return jax.make_array_from_callback((data.batch_size * pieces, width), sharding, shard)

        tokens = placed(lambda rows: rows.tokens, length + 1)
        is_masked = any(windows.is_masked for windows, _ in parts)
        counted = placed(lambda rows: rows.targets(is_masked), length) if is_partial or is_masked else None
        documents = placed(Rows.documents, length) if is_masked else None
        presence = placed(lambda rows: rows.present, length) if counted is not None and self._has_experts else None
        return Batch(tokens=tokens, counted=counted, documents=documents, presence=presence, pieces=pieces)

    def batch(self, mesh: Mesh, index: int) -> Batch:
        index = max(index, self._start)
        spans = zip(self.sources, self._counts(index), self._counts(index + 1), strict=True)
        parts = [(source.windows, source.shuffled(start, stop)) for source, start, stop in spans]
        return self._on_devices(parts, mesh, any(windows.has_chats for windows, _ in parts))

    def training(self, mesh: Mesh, done: int = 0) -> grain.DatasetIterator[Batch]:
        """The endless batches after the first `done`."""
        placed = grain.MapDataset.range(done, _ENDLESS).map(lambda batch: self.batch(mesh, batch))
        return iter(placed.to_iter_dataset(grain.ReadOptions(num_threads=1, prefetch_buffer_size=_PREFETCHED_BATCHES)))

    def validation(self, mesh: Mesh) -> dict[str, Iterator[Batch]]:
        """The batches of each set. From a set larger than `data.val_batches`, evenly spaced windows are taken."""
        size = self._data.batch_size

        def batches(windows: Windows, every: range) -> Iterator[Batch]:
            count = min(len(every), self._data.val_batches * size)
            chosen = [every[index * len(every) // count] for index in range(count)]
            for start in range(0, count, size):
                yield self._on_devices([(windows, chosen[start : start + size])], mesh, is_partial(windows, count))

        def is_partial(windows: Windows, count: int) -> bool:
            return windows.has_chats or count % size > 0

        return {windows.corpus.name: batches(windows, every) for windows, every in self._validation}
