"""The guard's decisions. They follow from the steps' results alone, so every process and every resume agrees."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ..config import GuardConfig
from ..errors import RunStopped

TENSORS = ("input", "weight", "gradient")
FIGURES = ("amax", "saturated", "flushed", "nonfinite")

# When the result of step n arrives, step n + 1 is already running. So a decision takes effect at step n + 2.
_LAG = 2
_STEPS_BETWEEN_WARNINGS = 100
_SMOOTHING = 0.05
_LOSS_SLACK = 0.1  # Near a loss of zero, a ratio alone would call noise a divergence.
_PROBE_SLACK = 1.1  # So that a batch whose loss was just within the limit passes when it is evaluated again.

Report = Callable[[int, str, str | None, str], None]  # step, kind, layer, reason


@dataclasses.dataclass(frozen=True)
class StepResult:
    """One step, on the host."""

    step: int
    loss: float
    grad_norm: float
    health: np.ndarray | None  # [layers, TENSORS, FIGURES]
    used_fp8: bool

    @property
    def is_finite(self) -> bool:
        return math.isfinite(self.loss) and math.isfinite(self.grad_norm)


@dataclasses.dataclass
class GuardState:
    """What a checkpoint keeps of the guard."""

    bf16_layers: dict[str, int] = dataclasses.field(default_factory=dict)  # layer -> its first step in BF16
    strikes: dict[str, int] = dataclasses.field(default_factory=dict)
    bf16_until: int = 0
    rollbacks: int = 0
    smoothed_loss: float | None = None
    best_loss: float | None = None
    suspect_since: int | None = None
    losses_after: int = 0  # The step after which the running mean began.


class Guard:
    def __init__(self, config: GuardConfig, layers: Sequence[str], always_bf16: frozenset[str], report: Report) -> None:
        self.memory = GuardState()
        self._config, self._layers, self._always_bf16, self._report = config, layers, always_bf16, report
        self._warned: dict[tuple[str, str], int] = {}
        self._retrying: int | None = None
        self._suspicion = ""

    @property
    def is_healthy(self) -> bool:
        """Whether the state may become a checkpoint to roll back to."""
        return self.memory.suspect_since is None and self._retrying is None

    def bf16_layers(self, step: int) -> frozenset[str]:
        if step == self._retrying or step <= self.memory.bf16_until:
            return frozenset(self._layers)
        return self._always_bf16 | {layer for layer, first in self.memory.bf16_layers.items() if step >= first}

    def _first_nonfinite(self, result: StepResult) -> tuple[str | None, str]:
        """The layer where non-finite values first appeared: forward in the inputs and weights, then backward."""
        what = "The loss" if not math.isfinite(result.loss) else "A gradient"
        if result.health is not None:
            seen = result.health[:, :, FIGURES.index("nonfinite")] > 0
            forward, backward = np.argwhere(seen[:, :2]), np.argwhere(seen[:, 2:])[::-1] + np.array([[0, 2]])
            for layer, tensor in (*forward, *backward):
                return self._layers[layer], f"{what} is not finite, first in this layer's {TENSORS[tensor]}"
        return None, f"{what} is not finite"

    def wants_retry(self, result: StepResult) -> bool:
        """Call it first for each result. True if the step changed nothing, and its batch should run again in BF16."""
        was_retry, self._retrying = self._retrying == result.step, None
        if result.is_finite:
            if was_retry:
                self._report(result.step, "retry", None, "The batch ran in BF16: the cause was FP8, or was transient.")
            return False
        layer, cause = self._first_nonfinite(result)
        if not self._config.enabled:
            self._report(result.step, "stop", layer, f"{cause}, and the guard is off.")
            raise RunStopped(f"Stopped at step {result.step}: {cause.lower()}. Set guard.enabled=true to recover.")
        if result.used_fp8:
            self._report(result.step, "skip", layer, f"{cause}. Nothing was changed.")
            self._retrying = result.step
            return True
        blame = "in BF16, so the cause is the data or the model, not FP8"
        self._report(result.step, "drop", layer, f"{cause}. This is {blame}. The batch is left out.")
        return False

    def _troubled_layers(self, health: np.ndarray) -> dict[str, tuple[str, str]]:
        """For each layer over a limit, what happened to its worst tensor, and a sentence on it. Worst layer first."""
        shares, troubled = health[:, :, 1:3], {}
        over = np.argwhere(shares > np.array([[[self._config.max_saturated, self._config.max_flushed]]]))
        for layer, tensor, figure in sorted(over.tolist(), key=lambda place: -shares[tuple(place)]):
            fate = ("saturated", "underflowed (was flushed to zero)")[figure]
            if self._layers[layer] not in troubled:
                text = f"{shares[layer, tensor, figure]:.1%} of its {TENSORS[tensor]} {fate}"
                troubled[self._layers[layer]] = fate, text
        return troubled

    def watch_layers(self, result: StepResult) -> None:
        """A layer gains a strike in a bad step, loses one in a good step, and goes to BF16 at `patience` strikes."""
        memory = self.memory
        if result.step == memory.bf16_until:
            self._report(result.step, "return", None, "The loss held in BF16. The next step is in FP8 again.")
        if result.health is None or not result.is_finite or not result.used_fp8:
            return
        exempt = self._always_bf16 | memory.bf16_layers.keys()
        strikes = {layer: count - 1 for layer, count in memory.strikes.items() if count > 1}
        for layer, (fate, finding) in self._troubled_layers(result.health).items():
            if layer in exempt:
                continue
            strikes[layer] = memory.strikes.get(layer, 0) + 1
            if abs(result.step - self._warned.get((layer, fate), -math.inf)) >= _STEPS_BETWEEN_WARNINGS:
                self._warned[layer, fate] = result.step
                self._report(result.step, "warning", layer, f"{finding}.")
            if self._config.enabled and strikes[layer] >= self._config.patience:
                memory.bf16_layers[layer] = result.step + _LAG
                reason = f"{finding}, after {strikes.pop(layer)} such steps. It stays in BF16 from step"
                self._report(result.step, "fallback", layer, f"{reason} {result.step + _LAG}.")
        memory.strikes = strikes

    def _loss_limit(self, step: int) -> float:
        """A loss above this is suspect."""
        seen = step - self.memory.losses_after
        factor = self._config.divergence * (1 + 1 / seen)  # The mean of few steps is noisy, so the limit starts wider.
        best = self.memory.best_loss if self._config.enabled else None
        return math.inf if best is None else best * factor + _LOSS_SLACK

    def trusts_weights(self, result: StepResult, loss_on: Callable[[int], float]) -> bool:
        """Whether the weights after `result` still do well on the last batch that went well.

        No training loss reflects the last update yet. And a run's last losses may be high only because their
        batches are hard, so the test uses a batch whose loss was normal.
        """
        last_normal = (self.memory.suspect_since or result.step + 1) - 1
        loss = loss_on(last_normal) if last_normal else math.nan
        if math.isfinite(loss) and loss <= _PROBE_SLACK * self._loss_limit(result.step):
            return True
        if self.memory.suspect_since is None:
            self._suspicion = f"the last update took its batch's loss from {result.loss:.3g} to {loss:.3g}"
        return False

    def has_diverged(self, result: StepResult) -> bool:
        """Whether the loss has now been far above its best, or not finite, for `patience` steps in a row."""
        memory, config = self.memory, self._config
        if not config.enabled:
            return False
        limit = self._loss_limit(result.step)
        if result.is_finite and result.loss <= limit:
            previous = result.loss if memory.smoothed_loss is None else memory.smoothed_loss
            seen = result.step - memory.losses_after
            memory.smoothed_loss = previous + max(_SMOOTHING, 1 / seen) * (result.loss - previous)
            has_settled = seen * _SMOOTHING > 1  # Until then, one easy batch could fix the best loss too low.
            memory.best_loss = min(memory.smoothed_loss, (memory.best_loss if has_settled else None) or math.inf)
            memory.suspect_since = None
            return False
        memory.suspect_since = memory.suspect_since or result.step
        state = (
            f"was above {limit:.3g} (last {result.loss:.3g})" if result.is_finite else "or a gradient was not finite"
        )
        self._suspicion = f"the loss {state} from step {memory.suspect_since} on"
        return result.step - memory.suspect_since + 1 >= config.patience

    def allow_rollback(self, result: StepResult) -> None:
        """Stops the run with a diagnosis if its tries are used up."""
        if self._config.enabled and self.memory.rollbacks < self._config.max_rollbacks:
            return
        if result.used_fp8:
            troubled = ", ".join(self.memory.strikes) or "none"
            cause = (
                f"It diverged in FP8 (layers with poor health: {troubled}). Try precision.recipe=block, "
                "precision.keep_first and keep_last, or a lower optim.learning_rate."
            )
        else:
            cause = "It diverged in BF16, so the cause is the data or the model, not FP8. Lower optim.learning_rate."
        reason = f"After {self.memory.rollbacks} rollback(s), {self._suspicion}. {cause}"
        self._report(result.step, "stop", None, reason)
        raise RunStopped(f"Stopped at step {result.step}. {reason}")

    def rolled_back(self, result: StepResult, step: int, saved: dict[str, Any]) -> None:
        """Restores the state `saved` at `step`, but keeps the count of rollbacks and the layers moved to BF16."""
        before, self.memory = self.memory, GuardState(**saved)
        self.memory.rollbacks = before.rollbacks + 1
        self.memory.bf16_layers = {layer: min(first, step + 1) for layer, first in before.bf16_layers.items()}
        plan = ""
        if len(self._always_bf16) < len(self._layers):
            self.memory.bf16_until = result.step + self._config.bf16_steps
            plan = f", in BF16 until step {self.memory.bf16_until}"
        worst = max(before.strikes, key=before.strikes.__getitem__, default=None)
        tries = f"try {self.memory.rollbacks} of {self._config.max_rollbacks}"
        reason = f"Diverged: {self._suspicion}. Back to step {step}{plan} ({tries})."
        self._report(result.step, "rollback", worst, reason)
