"""The one training loop, for every task. An iteration is one optimiser step, accumulation included."""

import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import asdict
from functools import partial
from typing import Any

import torch
from ignite.engine import Events
from monai.engines import IterationEvents, SupervisedTrainer
from monai.inferers import SimpleInferer
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from medvit.console import warn
from medvit.device import ranks
from medvit.device.runtime import explain_out_of_memory, is_out_of_memory, keep_freed_memory, seed_all
from medvit.engines.context_step import with_context
from medvit.engines.divergence import LossMonitor
from medvit.engines.events import BETWEEN_STEPS, TrainingEvents, silence_exception_log
from medvit.engines.forward import ForwardPass
from medvit.engines.norms import StatisticsBackup, enter_training_mode, freeze_batch_norms
from medvit.engines.replay import Replayer
from medvit.engines.step import PARTIAL_LABELS, Loss, Samples, StepOutput
from medvit.engines.tally import Tally
from medvit.engines.weights import WeightKeeper
from medvit.errors import MedvitError
from medvit.loading.loader import StepLoader, explain_loader_errors
from medvit.optimization.schedule import Schedule
from medvit.transfer import to_device
from medvit.transforms.augment import Augment

UNLIMITED_EPOCHS = 10**9
READ_EVERY = 20  # steps between readings of the loss, each of which makes the host wait for a GPU
FIXED_NORMS_FROM = 0.9  # of a cycle in which the patch grows
MEMORY_ADVICE = (
    "Set activation_checkpointing: true. Or, with a new output_dir if the run has a checkpoint, lower batch_size "
    "(and raise accumulation_steps to match), lower roi_size, or choose a smaller model."
)


class Trainer(SupervisedTrainer):
    """MONAI's trainer, with clipping, a time budget, autocast on any device, skipped steps and DDP.

    Every random draw derives from `seed` and the step, so the step count is the whole random state.

    Args:
        compile: true or false. Where one process makes a step in one pass on a GPU, `graphs` adds CUDA graphs, and
            `replay` uses them without the compiler.
        may_split: on running out of memory, take each batch in more parts. It is for a batch size that was planned.
        may_replay: whether the network and the loss do the same for all samples of a shape, as `Replayer` needs.
        freeze_norms: BatchNorm keeps and uses the statistics that it starts with.
        self_training: changes the stream's cases and the schedule's cycles between steps, as `SelfTraining` does.

    Attributes:
        counts_validation: whether the time of validation counts against the budget.
        stop_signal: the number of a signal that asks training to stop, or 0.
    """

    def __init__(
        self,
        device: torch.device,
        max_epochs: int | None,
        train_data_loader: StepLoader,
        network: nn.Module,
        optimizer: torch.optim.Optimizer,
        loss_function: Callable,
        augmentation: Callable,
        iterations_per_epoch: int,
        warmup: float,
        max_grad_norm: float | None,
        max_minutes: float | None = None,
        weights: WeightKeeper | None = None,
        precision: str = "fp32",
        accumulation_steps: int = 1,
        compile: bool | str = False,
        seed: int = 0,
        inferer: Any = None,
        train_handlers: list | None = None,
        postprocessing: Any = None,
        key_train_metric: dict | None = None,
        may_split: bool = False,
        freeze_norms: bool = False,
        decay: str = "cosine",
        self_training: Any = None,
        may_replay: bool = False,
    ) -> None:
        super().__init__(
            device,
            max_epochs or UNLIMITED_EPOCHS,
            train_data_loader,
            network,
            optimizer,
            loss_function.to(device) if isinstance(loss_function, nn.Module) else loss_function,
            iterations_per_epoch,
            inferer=inferer,
            postprocessing=postprocessing,
            key_train_metric=key_train_metric,
            event_names=[TrainingEvents],
            decollate=False,
            accumulation_steps=accumulation_steps,
        )
        silence_exception_log(self.logger)
        self.loader = train_data_loader
        self.augmentation = augmentation
        self.precision = precision
        self.seed = seed
        self.may_split = may_split
        self.may_replay = may_replay
        self.replayer: Replayer | None = None
        self.freeze_norms = freeze_norms
        self.compile: Any = compile
        self.max_grad_norm = max_grad_norm or float("inf")
        self.schedule = Schedule(iterations_per_epoch, max_epochs, max_minutes, warmup, decay)
        self.peak_rates = [group["lr"] for group in optimizer.param_groups]
        self.grad_scaler = torch.amp.GradScaler(device.type, enabled=precision == "fp16")
        self.weights = weights or WeightKeeper(network)
        self.monitor = LossMonitor(network, self._plain_loss, device)
        self.tally = Tally()
        self.stop_signal = 0
        self.counts_validation = False
        self._needs_logits = postprocessing is not None or key_train_metric is not None
        self._step_started = 0.0
        self._batch_requested = 0.0
        self.add_event_handler(Events.GET_BATCH_STARTED, self._before_batch)
        self.add_event_handler(Events.ITERATION_COMPLETED, self._after_step)
        self._register_handlers([handler for handler in train_handlers or [] if handler is not None])
        self.add_event_handler(Events.STARTED, self._validate_if_owed)
        for event in BETWEEN_STEPS:
            self.add_event_handler(event, self._stop_if_done)
        self.self_training = self_training
        if self_training:
            self_training.attach(self)

    @property
    def progress(self) -> float:
        return self.schedule.progress(self.tally.steps, self.tally.seconds)

    @property
    def phase(self) -> float:
        return self.schedule.phase(self.progress)

    @property
    def done(self) -> bool:
        return self.progress >= 1 or self.tally.stopped_early

    def run(self) -> None:  # type: ignore[override]
        if self.done and not self.tally.validation_owed:
            return
        if self.state.device.type == "cpu":
            keep_freed_memory()
        self._prepare_passes()
        if self.self_training:
            self.self_training.start()
        self.loader.prepare()
        self.loader.first_step = self.tally.steps
        self.loader.stage = self.loader.stage_at(self.phase)
        self.state.iteration = self.tally.steps
        self.state.epoch = self.tally.steps // self.schedule.iterations_per_epoch
        enter_training_mode(self.network)
        self._step_started = time.perf_counter()
        try:
            with explain_loader_errors(), explain_out_of_memory(MEMORY_ADVICE):
                super().run()
        finally:
            self._stop_replaying()
            self.loader.release()
            if self.self_training:
                self.self_training.close()

    def _prepare_passes(self) -> None:
        """Wrap the network for several processes, and compile it and the loss."""
        device = self.state.device
        on_cuda = device.type == "cuda"
        network = self.network
        if ranks.world_size() > 1:
            # Each rank normalises by its own batch, since SyncBatchNorm makes the host wait in every layer.
            # DDP hands the first rank's running statistics to the others before each step.
            network = DistributedDataParallel(network, [device.index] if on_cuda else None)
        self._no_sync = getattr(network, "no_sync", nullcontext)
        one_pass = ranks.world_size() == self.accumulation_steps == self.tally.splits == 1
        self._uses_graphs = self.compile == "graphs" and on_cuda and one_pass
        self._forward = ForwardPass(
            self.network,
            self.loss_function,
            self.inferer,
            self.precision,
            wrapped=network,
            compile="graphs" if self._uses_graphs else self.compile not in (False, "replay"),
            needs_logits=self._needs_logits,
            before_loss=partial(self.fire_event, IterationEvents.FORWARD_COMPLETED),
        )
        self._parameters = [parameter for parameter in self.network.parameters() if parameter.requires_grad]
        self._statistics = StatisticsBackup(self.network)
        is_stock = type(self.inferer) is SimpleInferer and type(self) is Trainer
        is_own_pass = self.may_replay and is_stock and not self._is_watched_within_passes
        if self.compile == "replay" and on_cuda and one_pass and is_own_pass:
            self.replayer = Replayer(self._backpropagate, self.network, device)

    @property
    def _is_watched_within_passes(self) -> bool:
        """Whether a handler or a metric counts on what happens in the middle of a pass, which a replay skips."""
        events = IterationEvents.FORWARD_COMPLETED, IterationEvents.LOSS_COMPLETED
        return self._needs_logits or any(self._event_handlers.get(event) for event in events)

    def _stop_replaying(self) -> None:
        """Let go of all that holds the graphs' memory."""
        if self.replayer:
            self.replayer = None
            self.optimizer.zero_grad()
            if isinstance(self.state.output, StepOutput):
                vars(self.state.output).clear()

    def _before_batch(self, engine: Any) -> None:
        self._batch_requested = time.perf_counter()
        tally = self.tally
        stage = self.loader.stage_at(self.phase)
        if stage != self.loader.stage or self.loader.add_workers(tally.steps, tally.waiting_seconds, tally.seconds):
            self.loader.stage = stage
            self._restart_loader(tally.steps)
        # A growing patch ends single and large. Those steps adapt the weights to the statistics that prediction uses.
        if self.freeze_norms or (self.loader.stages and self.phase >= FIXED_NORMS_FROM):
            freeze_batch_norms(self.network)

    def _restart_loader(self, step: int) -> None:
        self.loader.first_step = step
        self.set_data(self.loader)

    def _iteration(self, engine: Any, batch: dict[str, Any]) -> dict:
        self.tally.waiting_seconds += time.perf_counter() - self._batch_requested
        seed_all(self.state.device, self.seed, self.tally.steps, ranks.rank())
        rate = self.schedule.rate(self.progress)
        for group, peak in zip(self.optimizer.param_groups, self.peak_rates, strict=True):
            group["lr"] = peak * rate
        samples = self._augment(batch)
        if isinstance(self.loss_function, Loss):
            self.loss_function.follow(1.0 if self.schedule.cycle(self.progress) else self.phase)
        self._statistics.save()
        self.state.output = output = StepOutput()
        while (loss := self._accumulate_gradient(output, samples)) is None:
            output.clear()
            vars(output).clear()  # `logits` holds the failed pass's activations
            self._statistics.restore()
        self.fire_event(IterationEvents.BACKWARD_COMPLETED)
        output["loss"] = loss
        if "pred" in output:
            output["pred"] = output["pred"].detach()
        self._update_weights(loss)
        self.fire_event(IterationEvents.MODEL_COMPLETED)
        return self.state.output

    def _augment(self, batch: dict[str, Any]) -> Samples:
        images, labels = (to_device(batch[key], self.state.device) for key in ("image", "label"))
        size = [self.loader.stage.size] if self.loader.stage else []
        images, labels = self.augmentation(images, labels, batch["seed"].tolist(), *size)
        samples = Samples(images, labels, self._unknown_structures(batch))
        if type(self.inferer) is not SimpleInferer:
            return samples
        return with_context(samples, self.network, self.augmentation, batch)

    def _unknown_structures(self, batch: dict[str, Any]) -> Tensor | None:
        """For each augmented sample, the structures that its mask says nothing about. None if masks are complete."""
        if "unknown" not in batch:
            return None
        if not (isinstance(self.loss_function, Loss) and isinstance(self.augmentation, Augment)):
            raise MedvitError(PARTIAL_LABELS)
        flags = self.augmentation.mirror_structures(batch["unknown"], batch["seed"].tolist())
        return to_device(flags, self.state.device)

    def _accumulate_gradient(self, output: StepOutput, samples: Samples) -> Tensor | None:
        """Compute the batch's gradient, and return its loss. None if memory ran out and room was made to try again."""
        self.optimizer.zero_grad()
        if self._uses_graphs:
            torch.compiler.cudagraph_mark_step_begin()
        size = len(samples.image)
        total = samples.image.new_zeros((), dtype=torch.float32)
        parts = samples.chunk(self.accumulation_steps * self.tally.splits)
        try:
            for part in parts:
                if self.replayer:
                    self.replayer(output, part)
                else:
                    with nullcontext() if part is parts[-1] else self._no_sync():
                        self._backpropagate(output, part, len(part.image) / size)
                self.monitor.keep_first_batch(part, output["loss"])
                total += output["loss"].detach() / (size / len(part.image))
        except (RuntimeError, MemoryError) as error:
            if is_out_of_memory(error) and self._make_room(len(parts[0].image)):
                return None
            raise
        return total

    def _backpropagate(self, output: StepOutput, samples: Samples, share: float = 1.0) -> None:
        """Put the loss in `output`, and add its gradient. `share` is that of these samples in the step."""
        if samples.unknown is not None and isinstance(self.loss_function, Loss):
            self.loss_function.leave_out(samples.unknown)
        self._forward(output, samples)
        self.fire_event(IterationEvents.LOSS_COMPLETED)
        # The weight is NaN where the loss is not finite, so the gradient tells every rank.
        weight = output["loss"].detach() * 0 + share
        self.grad_scaler.scale(output["loss"] * weight).backward()

    def _make_room(self, samples: int) -> bool:
        """Lower the need for memory after a pass over so many samples ran out. Returns whether that was possible."""
        if ranks.world_size() > 1:
            return False  # the other ranks would wait for a gradient from this one
        if self.replayer:
            self._stop_replaying()
            warn("Out of GPU memory. Training gives up its CUDA graphs, and goes on more slowly.")
            return True
        if self.loader.resident:
            self.loader.leave_device()
            self._restart_loader(self.tally.steps + 1)
            warn("Out of GPU memory. The prepared cases leave the GPU, and the same samples come from the host.")
            return True
        if samples < 2 or not self.may_split or self._uses_graphs:
            return False
        self.tally.splits *= 2
        half = (samples + 1) // 2
        warn(f"Out of memory with {samples} samples at once. The batch is accumulated in parts of {half}.")
        return True

    def _plain_loss(self, samples: Samples) -> Tensor:
        """The loss without compiled code, DDP or events."""
        return ForwardPass(self.network, self.loss_function, self.inferer, self.precision)(StepOutput(), samples)

    def _update_weights(self, loss: Tensor) -> None:
        """Take the optimiser's step unless the gradient is not finite. Ranks share the gradient, so they agree."""
        self.grad_scaler.unscale_(self.optimizer)
        is_finite = nn.utils.clip_grad_norm_(self._parameters, self.max_grad_norm).isfinite()
        if loss.is_cuda and self.optimizer.defaults.get("fused"):
            # A fused optimiser skips the step on the device, so the host need not wait.
            self.optimizer.found_inf = (~is_finite).float()  # type: ignore[attr-defined]
            self.optimizer.step()
        elif is_finite:
            self.optimizer.step()
        self.grad_scaler.update()
        self._statistics.restore(unless=is_finite)
        self.monitor.add_step(loss, is_finite)
        self.tally.steps += 1
        self.weights.update_average(self.tally.steps)

    def _after_step(self, engine: Any) -> None:
        now = time.perf_counter()
        tally = self.tally
        seconds = tally.seconds + now - self._step_started
        # Ranks must agree on the clocks that decide the rate, validation and the end.
        tally.seconds, tally.validation_seconds = ranks.highest(seconds, tally.validation_seconds)
        self._step_started = now
        if tally.steps % READ_EVERY == 0 or self.done:
            self.read_loss()
        if self.done:
            self.monitor.check_weights(tally)
        if self.self_training and self.self_training.after_step():
            self.loader.prepare()
            self._restart_loader(tally.steps)

    def read_loss(self) -> None:
        """Bring the tally up to date with the device, and raise if training has diverged. All ranks call this."""
        if not self.monitor.unread_steps:
            return
        if self.monitor.read(self.tally):
            self.fire_event(TrainingEvents.LOSS_READ)
            self.monitor.check_loss(self.tally)
        self.monitor.check_skips(self.tally, self.state.batch)

    def check_ending(self) -> None:
        """Raise if the last steps were all skipped, and nothing shows that the weights still work."""
        self.monitor.check_ending(self.tally)

    @contextmanager
    def paused(self, account: str) -> Iterator[None]:
        """Book the time spent in this block to a field of the tally. Only validation may count against the budget."""
        start = time.perf_counter()
        yield
        enter_training_mode(self.network)
        spent = time.perf_counter() - start
        if account != "validation_seconds" or not self.counts_validation:
            self._step_started += spent
        setattr(self.tally, account, getattr(self.tally, account) + spent)

    def _validate_if_owed(self, engine: Any) -> None:
        if self.tally.validation_owed:
            self.fire_event(TrainingEvents.VALIDATION_OWED)

    def _stop_if_done(self, engine: Any) -> None:
        # After the last epoch's last step ignite ends by itself, and still tells the handlers of that epoch.
        is_last = self.state.epoch == self.schedule.max_epochs and self.schedule.progress(self.tally.steps, 0) == 1
        if self.done and not is_last:
            self.terminate()

    def training_state(self) -> dict[str, Any]:
        """The content of a checkpoint. All ranks must call this together."""
        return {
            **self.monitor.state_dict(),
            "network": self.network.state_dict(),
            "optimizer": self.optimizer.state_dict(),
            "scaler": self.grad_scaler.state_dict(),
            "weights": self.weights.state_dict(),
            "tally": asdict(self.tally),
            "seed": self.seed,
            **(self.self_training.state_dict() if self.self_training else {}),
        }

    def restore(self, state: Mapping[str, Any]) -> None:
        self.network.load_state_dict(state["network"])
        self.optimizer.load_state_dict(state["optimizer"])
        if state["scaler"]:
            self.grad_scaler.load_state_dict(state["scaler"])
        self.weights.load_state_dict(state["weights"])
        self.monitor.load_state_dict(state)
        self.tally = Tally(**state["tally"])
        if self.self_training:
            self.self_training.load_state_dict(state)
