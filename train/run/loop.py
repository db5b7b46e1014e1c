"""The training loop. The host stays one step ahead of the devices, and reads each result while the next step runs."""

import contextlib
import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

import fp8jax
from fp8jax._gpus import tuning
from fp8jax.checkpoint import CheckpointError, Checkpoints, StorageError

from ..config import Config, flatten
from ..data.batch import Batch
from ..data.dataset import Dataset
from ..errors import RunStopped, UserError
from ..hf.source import HuggingFaceSource
from ..models.costs import weight_count
from ..models.decoder import ATTENTION, HEAD, Decoder, kept_in_bf16, layer_names
from ..models.layers.block import Balance
from ..models.weights import load_model
from ..parallel import hosts
from ..parallel.mesh import make_mesh, mesh_shape
from .folder import RunFolder
from .guard import Guard, GuardState, StepResult
from .inputs import Inputs
from .layouts import check_fits
from .lock import RunLock
from .metrics import SUPERSEDED, RunLog, scalars
from .packing import packed_slots
from .profiler import Profiler
from .progress import Display, Meter
from .sources import RunSource, open_source
from .stage import Stage, stage_after
from .step import (
    StepOutput,
    TrainState,
    abstract_state,
    amaxes_of,
    backends,
    initial_state,
    make_eval_step,
    make_train_step,
)
from .stop_signal import StopSignal
from .tracker import Tracker
from .tuning import check_kernels, pin_tuning

_RESUME = "The same command resumes the run."


class PendingStep(NamedTuple):
    """A step that has been given to the devices."""

    step: int
    output: StepOutput
    used_fp8: bool


class Trainer:
    """Trains `config`, or goes on from the newest checkpoint in its folder."""

    def __init__(self, config: Config) -> None:
        if config.lora.rank and not config.init_from:
            raise UserError("lora.rank would adapt frozen random weights. Name a trained model in init_from.")
        self.config, self.mesh = config, make_mesh(config)
        check_fits(config, mesh_shape(config, self.mesh.size))
        self.folder = RunFolder(config.out_dir, config.checkpoint.dir)
        self.source: RunSource | HuggingFaceSource | None = None
        self.checkpoints = Checkpoints(self.folder.checkpoints, config.checkpoint.keep, config.checkpoint.keep_every)
        self.lock = RunLock(self.folder.path, self.folder.checkpoints)
        self.log = RunLog(self.folder.path if hosts.is_first() else None, config.tensorboard)
        self.tracker = Tracker(config, self.folder.path)
        self.profiler = Profiler(config.profile_steps, self.folder.path / "tensorboard")
        self.display, self.meter = Display(config.steps, hosts.is_first()), Meter(config)
        self.recipe, self.layers = config.precision.build_recipe(), layer_names(config)
        always_bf16 = kept_in_bf16(config)
        if not self.recipe.uses_fp8:
            always_bf16 |= {name for name in self.layers if not name.endswith(f"/{ATTENTION}")}
        self.layers += [HEAD] * (config.precision.head != "bf16")
        self.guard = Guard(config.guard, self.layers, always_bf16, self._report)
        self.stage = Stage()
        self.train_step = functools.cache(
            lambda bf16: make_train_step(config, self.mesh, bf16, self.stage.schedule_start)
        )
        self.eval_step = functools.cache(lambda bf16: make_eval_step(config, self.mesh, bf16))
        self._batches: Any = None
        self._slots = 0
        self._origin: dict[str, Any] = {}

    @tuning.restored()
    def run(self) -> None:
        try:
            hosts.on_first(self.lock.take)
            self.inputs = Inputs(self.config, self.folder)
            done = self._resume()
            if done >= self.config.steps:
                self._check_finished(done)
                return
            check_kernels(self.config)
            pin_tuning(self.folder.path, self.config, self.mesh, self.config.steps - done)
            self._slots, message = packed_slots(self.config, self.mesh, self.dataset)
            if message:
                self.display.say(message)
            self._claim_folder()
            self._train(done)
        except StorageError as error:
            raise RunStopped(f"{error}\n{_RESUME}", on_every_host=False) from error
        finally:
            self.lock.release()

    def _train(self, done: int) -> None:
        try:
            with contextlib.ExitStack() as stack:
                stack.callback(self.log.close)
                hosts.on_first(self.tracker.start)
                stack.push(lambda failure, *_: self.tracker.finish(failure is not None))
                stack.callback(self._stop_trace)
                self._go_to(done)
                stack.callback(lambda: self._batches.close())
                with StopSignal() as stop, self.display, self.checkpoints:
                    self._loop(done, stop)
        except CheckpointError as error:
            raise RunStopped(f"{error}\n{_RESUME}", on_every_host=False) from error
        except OSError as error:
            message = f"Could not write to {error.filename or self.folder.path}: {error.strerror or error}."
            raise RunStopped(f"{message}\n{_RESUME}", on_every_host=False) from error
        if self.config.checkpoint.dir:
            self.display.say(f"Done. Metrics are in {self.folder.path}, checkpoints in {self.checkpoints.directory}")
        else:
            self.display.say(f"Done. Metrics and checkpoints are in {self.folder.path}")

    def _claim_folder(self) -> None:
        config = self.config
        facts: dict[str, Any] = self.inputs.facts | self._origin
        facts["device"] = f"{jax.device_count()} × {jax.devices()[0].device_kind}"
        facts["backends"] = backends(config, self.mesh) if self.recipe.uses_fp8 else {}
        for backend, why in facts["backends"].items():
            self.display.say(f"Backend: {backend} ({why})")
        hosts.on_first(lambda: self.folder.claim(config, self.inputs.tokenizer, facts, self.stage.start))

    def _check_finished(self, done: int) -> None:
        before = (self.folder.record() or {})["config"]
        changed = [key for key, value in flatten(self.config).items() if before.get(key, value) != value]
        if changed := [f"{key}={before[key]}" for key in changed if key.startswith("precision.")]:
            raise UserError(
                f"{self.folder.path} holds a finished run with {', '.join(changed)}.\n"
                f"Choose another out_dir, or set steps above {done} to continue it with the new precision."
            )
        self.display.say(f"The run in {self.folder.path} is already at step {done}. Raise steps to continue it.")

    def _first_weights(self) -> Decoder | None:
        if not (name := self.config.init_from):
            return None
        self.source = source = self.source or open_source(name)
        # The source's config.json names token ids, which hold only for its own tokenizer.
        if self.config.data.tokenizer == source.settings.get("data.tokenizer"):
            self._origin["init_from_config"] = source.hf_config
        if isinstance(source, HuggingFaceSource):
            if source.location.on_hub:
                self._origin["init_from_revision"] = commit = source.location.folder.name
                self.folder.check_revision(name, commit)
            hosts.on_each(lambda: source.checkpoint)  # One host's download may take far longer than another's.
        return load_model(self.config, self.mesh, source.reader(self.mesh))

    def load_state(self) -> tuple[int, dict[str, Any]]:
        """Takes the newest checkpoint, or the first weights. Returns its step and the guard's memory."""
        config = self.config
        if not self.checkpoints.steps() and config.stage == 1:
            self.state = initial_state(config, self.mesh, self._first_weights())
            return 0, {}
        template = abstract_state(config, self.mesh)
        try:
            restored = self.checkpoints.restore(template.model, template.optimizer)
        except StorageError:
            raise
        except CheckpointError as error:
            raise UserError(f"{error}\nTo start again, choose another out_dir.") from error
        memory, was = restored.extra["guard"], restored.config["precision"]["recipe"]
        if was != config.precision.recipe:
            self.display.say(f"The recipe changes from {was} to {config.precision.recipe}, in every layer.")
            memory |= {"bf16_layers": {}, "strikes": {}}
        stage = stage_after(restored, config, self.inputs.corpora)
        if stage.schedule_start != self.stage.schedule_start:
            self.train_step.cache_clear()
        if stage.start == restored.step:  # Other data, or another length, has another loss.
            memory |= {"smoothed_loss": None, "best_loss": None, "suspect_since": None, "losses_after": stage.start}
        self.stage = stage

        def refit(path: jax.tree_util.KeyPath, leaf: jax.Array) -> jax.Array:
            return fp8jax.adapt_state(leaf, self.recipe) if "fp8_scales" in jax.tree_util.keystr(path) else leaf

        with jax.set_mesh(self.mesh):
            model = jax.tree.map_with_path(refit, restored.model)
            amaxes = jax.jit(functools.partial(amaxes_of, config))(model)
        self.state = TrainState(
            model=model, optimizer=restored.optimizer, halted=self._not_halted(), kernel_amaxes=amaxes
        )
        return restored.step, memory

    def _not_halted(self) -> jax.Array:
        return jax.make_array_from_callback((), NamedSharding(self.mesh, PartitionSpec()), lambda _: np.False_)

    def _resume(self) -> int:
        config, (done, memory) = self.config, self.load_state()
        self.guard.memory, self.dataset = GuardState(**memory), self.inputs.dataset(self.stage)
        weights = weight_count(config.model)
        self.display.say(
            f"{weights / 1e6:,.2f}M weights, {config.precision.recipe}, {self.dataset.tokens:,} tokens, "
            f"{jax.devices()[0].device_kind} ({mesh_shape(config, self.mesh.size)})"
        )
        self._describe_data(self.dataset)
        if 0 < done < config.steps:
            self.display.say(f"Resuming from step {done}{f', in stage {config.stage}' * (config.stage > 1)}.")
        elif done == 0 and (metrics := self.folder.path / "metrics.jsonl").exists() and metrics.stat().st_size:
            moved = metrics.with_suffix(SUPERSEDED)
            self.display.say(f"The run has no checkpoint, so it starts again. Its earlier metrics move to {moved}.")
        return done

    def _describe_data(self, dataset: Dataset) -> None:
        data, steps = self.config.data, max(self.config.steps, self.stage.start)
        for (name, epochs), share in zip(dataset.epochs(steps).items(), dataset.shares, strict=True):
            if data.weights or epochs > 1:
                self.display.say(f"{name}: {float(share):.1%} of the sequences, {epochs:,.2f} epochs by step {steps}")
        if dataset.cut_chats:
            self.display.say(
                f"{dataset.cut_chats:,} chat(s) are longer than data.seq_len={data.seq_len}. Each is cut into several "
                "sequences, and the later ones lack its start."
            )

    def _go_to(self, done: int) -> None:
        hosts.on_first(lambda: self.log.rewind(done))
        self._seek(done)

    def _seek(self, done: int) -> None:
        if self._batches is not None:
            self._batches.close()
        self._batches = self.dataset.training(self.mesh, done)
        self.meter.pause()

    def _report(self, step: int, kind: str, layer: str | None, reason: str) -> None:
        self.log.event({"step": step, "event": kind, "layer": layer, "reason": reason})
        self.display.say(f"step {step}  {kind}{f' ({layer})' if layer else ''}: {reason}")

    def _packed(self, batch: Batch) -> Batch:
        return dataclasses.replace(batch, slots=self._slots)

    def dispatch(self, step: int, batch: Batch, bf16: frozenset[str]) -> StepOutput:
        self.state, output = self.train_step(bf16)(self.state, self._packed(batch))
        return output

    def _start(self, step: int) -> PendingStep:
        bf16, compiled = self.guard.bf16_layers(step), self.train_step.cache_info().currsize
        self.profiler.before(step)
        self.meter.resume()
        with jax.profiler.StepTraceAnnotation("train", step_num=step):
            output = self.dispatch(step, next(self._batches), bf16)
        if self.train_step.cache_info().currsize > compiled:
            self.meter.pause()
        return PendingStep(step=step, output=output, used_fp8=len(bf16) < len(self.layers))

    def _stop_trace(self) -> None:
        if self.profiler.stop():
            self.display.say(f"Wrote a profile. See it with: xprof {self.profiler.folder}")
            self.meter.pause()

    def _is_due(self, step: int, every: int) -> bool:
        return step == self.config.steps or (every > 0 and step % every == 0)

    def _loop(self, done: int, stop: StopSignal) -> None:
        config, running, owes_checkpoint = self.config, None, False
        while done < config.steps:
            current = running or self._start(done + 1)
            stopping = stop.poll()
            periods = config.checkpoint.every, config.checkpoint.keep_every
            saving = stopping or owes_checkpoint or any(self._is_due(current.step, every) for every in periods)
            # A save or an evaluation needs this step's state, which the next step would consume.
            needs_state = saving or self._is_due(current.step, config.eval_every)
            running = None if needs_state or self.profiler.is_edge(current.step) else self._start(current.step + 1)
            loss, grad_norm, learning_rate, health, balance = jax.device_get(current.output)
            result = StepResult(
                step=current.step,
                loss=float(loss),
                grad_norm=float(grad_norm),
                health=health,
                used_fp8=current.used_fp8,
            )
            self.meter.tick()
            if self.profiler.is_edge(result.step):
                self._stop_trace()

            retry = self.guard.wants_retry(result)
            if not result.is_finite:  # `halted` is set on the devices, so the running step changes nothing.
                self.state, running = self.state._replace(halted=self._not_halted()), None
                self._seek(result.step - retry)
            if retry:
                continue
            self.guard.watch_layers(result)
            has_diverged, is_last = self.guard.has_diverged(result), result.step == config.steps
            # While the loss is suspect, a save is put off until it recovers. The last step's save cannot be put off.
            may_save = saving and not has_diverged and (self.guard.is_healthy or is_last)
            if may_save and (is_last or not stopping):  # A stop has no time to compile an evaluation.
                may_save = self.guard.trusts_weights(result, functools.partial(self._loss_on, result.step))
            if has_diverged or (is_last and not may_save):
                done, running, owes_checkpoint = self._roll_back(result), None, False
                continue
            done = result.step
            self._log(result, float(learning_rate), balance)
            owes_checkpoint = saving and not may_save
            if may_save:
                self._save(done)
                if stopping and not is_last:
                    raise RunStopped(f"Stopped and saved at step {done}. The same command resumes.", 128 + stop.number)

    def _loss_on(self, step: int, earlier: int) -> float:
        """The loss of the weights after `step`, on the batch of the step `earlier`."""
        evaluate = self.eval_step(self.guard.bf16_layers(step))
        loss = float(evaluate(self.state.model, self._packed(self.dataset.batch(self.mesh, earlier - 1)))[0])
        self.meter.pause()
        return loss

    def _log(self, result: StepResult, learning_rate: float, balance: Balance | None) -> None:
        self.display.advance(result)
        evaluating = self._is_due(result.step, self.config.eval_every)
        if not (evaluating or self._is_due(result.step, self.config.log_every)):
            return
        bf16 = self.guard.bf16_layers(result.step)
        row = self.meter.row(result) | {"learning_rate": learning_rate, "bf16_layers": len(bf16)}
        if balance is not None:
            row["balance_loss"] = float(balance.loss.mean())
            row["max_expert_load"] = float(balance.load.max() * balance.load.shape[1])
            row["expert_load"] = np.round(balance.load.astype(float), 5).tolist()
        if self.config.data.weights:
            row["epochs"] = self.dataset.epochs(result.step)
        if evaluating:
            row |= self._validate(bf16)
        self.log.metrics(row)
        self.tracker.log({"step": result.step, **dict(scalars(row))})
        self.display.show(row)

    def _validate(self, bf16: frozenset[str]) -> dict[str, Any]:
        """In the mean, the sources of a mixture have their training shares, and `val_path` sets have equal ones."""
        val_losses = {}
        for name, batches in self.dataset.validation(self.mesh).items():
            results = jax.device_get([self.eval_step(bf16)(self.state.model, self._packed(batch)) for batch in batches])
            losses, counts = np.array(results, np.float64).T
            val_losses[name] = float(np.average(losses, weights=counts))
        self.meter.pause()
        shares = None if self.config.data.val_path else np.array(self.dataset.shares, float)
        mean = float(np.average(list(val_losses.values()), weights=shares))
        return {"val_loss": mean} | ({"val_losses": val_losses} if len(val_losses) > 1 else {})

    def _save(self, step: int) -> None:
        self.lock.confirm()
        self.checkpoints.save(
            step,
            self.state.model,
            self.state.optimizer,
            data=self.stage.note(self.dataset.places(step)),
            config=dataclasses.asdict(self.config),
            extra={"guard": dataclasses.asdict(self.guard.memory)},
        )
        self.meter.pause()

    def _roll_back(self, result: StepResult) -> int:
        self.guard.allow_rollback(result)
        self.checkpoints.wait()
        self.lock.confirm()
        for step in self.checkpoints.steps():
            if step >= (self.guard.memory.suspect_since or result.step):  # Saved as a last step, then extended.
                self.checkpoints.set_aside(step, "diverged")
        del self.state  # The devices have no room for two states.
        done, memory = self.load_state()
        self.dataset = self.inputs.dataset(self.stage)
        self.guard.rolled_back(result, done, memory)
        self._go_to(done)
        return done


def train(config: Config) -> None:
    Trainer(config).run()
