"""A stage: the steps of a run that share a schedule, a batch shape and a mixture. Each checkpoint holds its own."""

import dataclasses
from collections.abc import Mapping, Sequence

from fp8jax.checkpoint import Restored

from .. import migrations
from ..config import Config
from ..config.parse import config_from_dict
from ..data.dataset import Place
from ..data.windows import Corpus

_SCHEDULE = ("learning_rate", "warmup_steps", "schedule", "decay_fraction", "final_fraction")


@dataclasses.dataclass(frozen=True)
class Stage:
    number: int = 1
    start: int = 0  # The number of steps before the stage.
    schedule_start: int = 0  # The step from which the learning rate's schedule counts.
    places: dict[str, Place] = dataclasses.field(default_factory=dict)  # At the stage's start, by corpus digest.
    mixes_in_order: bool = False  # See `Mixture`.

    def note(self, places: Mapping[str, Place]) -> dict[str, object]:
        """What a checkpoint stores of the stage, when the data has reached `places`."""
        reached = {digest: vars(place) for digest, place in places.items()}
        return {"format": migrations.FORMAT, "stage": dataclasses.asdict(self), "places": reached}


def _places(stored: Mapping[str, Mapping[str, int]]) -> dict[str, Place]:
    return {digest: Place(**place) for digest, place in stored.items()}


def stage_after(restored: Restored, config: Config, corpora: Sequence[Corpus]) -> Stage:
    """The checkpoint's own stage. If `config` asks for another or the tokens are new, a stage that starts there."""
    before = config_from_dict(restored.config)
    position = migrations.data_position(restored.data, restored.step, before, corpora)
    stored, places = position["stage"], _places(position["places"])
    if stored["number"] == config.stage and all(corpus.digest in places for corpus in corpora):
        return Stage(**stored | {"places": _places(stored["places"])})
    keeps_schedule = all(getattr(before.optim, key) == getattr(config.optim, key) for key in _SCHEDULE)
    schedule_start = stored["schedule_start"] if keeps_schedule else restored.step
    return Stage(number=config.stage, start=restored.step, schedule_start=schedule_start, places=places)
