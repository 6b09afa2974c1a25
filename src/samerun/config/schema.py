"""Every setting of a run. docs/reference/settings.md is made from the descriptions here."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import Field, ValidationError, field_validator, model_validator

from samerun.config.batch import Batch
from samerun.config.layout import ParallelDims
from samerun.config.messages import explain, settings
from samerun.config.parallel import Parallel, micro_sizes
from samerun.config.phases import PhaseSettings, Recipe
from samerun.config.recipe import Clip, Ema, Optimizer, Schedule, Teacher
from samerun.config.section import (
    Arguments,
    Cadence,
    CadenceOrTime,
    Conflict,
    Count,
    Defaults,
    Flag,
    Interval,
    Length,
    Location,
    Mode,
    Name,
    Names,
    Section,
    Whole,
    at_most,
)
from samerun.config.skip import Skip
from samerun.errors import InputError, suggest

_OPEN_SECTIONS = "task_args.", "phases.", "optimizer.args.", "schedule.args.", "Task."


class Data(Section):
    shuffle: Flag = True
    """Read each epoch of a map-style dataset in a new order."""
    workers: Annotated[Whole, at_most(1024)] = 0
    """Loader processes for each rank. With 0, the rank loads for itself."""
    on_error: Literal["stop", "skip"] = "stop"
    """With skip, a sample that fails to load is named and counted. Training takes another in its place."""


class Eval(Section):
    every: Cadence | None = None
    """How often to evaluate, besides at the end."""
    at_start: Flag = False
    """Also evaluate before the first step. It is logged as step 0, which `checkpoint.best`, `schedule.plateau` and
    `EarlyStopping` leave out."""
    micro: Count | None = None
    """Samples per forward pass in evaluation and `predict`. It need not divide anything. Default: `batch.micro`."""


class Mlflow(Section):
    uri: Name | None = None
    """The tracking server or store, such as sqlite:///mlflow.db. Default: the client's own."""
    experiment: Name | None = None
    """Its name. It is made if there is none. Default: the client's own."""


class Log(Section):
    every: Cadence = "10 steps"
    """How often values are read from the device and written. Every step still gets its line in the log."""
    tensorboard: Flag = False
    """Also write TensorBoard events to the run folder."""
    wandb: Arguments | None = None
    """Also send the settings and the log to Weights & Biases: arguments of `wandb.init`, such as project."""
    mlflow: Mlflow | None = None
    """Also send the settings and the log to MLflow."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        for key in sorted((self.wandb or {}).keys() & {"id", "resume", "resume_from", "fork_from", "reinit"}):
            raise Conflict(f"wandb.{key}", "is set by samerun, which keeps one run across resumes. Remove it.")
        return self


class Best(Section):
    metric: Name = "val/loss"
    """A value of metrics.jsonl, such as val/top1 or one that a hook logs, but no count of samples and no speed/*."""
    mode: Mode | None = None
    """Which way is better. Default: min for a loss, and max for top1, top5 and accuracy. Other metrics need it."""
    keep: Count = 1
    """How many of the best checkpoints to keep."""


class Checkpoint(Section):
    every: CadenceOrTime | None = "10 minutes"
    """How often to save, besides at the end, at `stop_after` and on a signal."""
    keep: Count = 3
    """How many of the newest checkpoints to keep. A resume that leaves it out keeps the run's."""
    keep_every: Cadence | None = None
    """Also save these steps, and never delete them. A resume that leaves it out keeps the run's."""
    best: Best | None = None
    """Also save and keep the steps with the best value of a metric. A resume that leaves it out keeps the run's."""


class Resume(Section):
    path: Location | None = None
    """A run folder or checkpoint to go on from, while `run_dir` has no checkpoint."""
    step: Whole | None = None
    """Branch after this step of that run. If it has no checkpoint, the steps up to it are computed again."""
    optimizer: Flag = True
    """Take the optimizer state from `resume.path` too."""
    accept_changes: Flag | list[Name] = False
    """Go on although settings or data differ from the checkpoint's, and record that. A list names the only keys that
    may differ."""

    @field_validator("accept_changes", mode="before")
    @classmethod
    def _check_keys(cls, value: object) -> object:
        if isinstance(value, bool):
            return value
        keys = list(value) if isinstance(value, list | tuple) else [value]
        known = [key for key, _ in settings(FileConfig)] + ["train_data", "classes", "model", "Task"]
        for key in keys:
            if not isinstance(key, str):
                raise ValueError(f"is {value!r}, but must be true, false or a list of keys, such as [duration].")
            if key not in known and not key.startswith(_OPEN_SECTIONS):
                raise ValueError(f"has {key!r}, which is not a setting.{suggest(key, known)}")
        return keys

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.path is None:
            self.refuse_unused(("step", "optimizer"), "without resume.path")
        return self


class Init(Section):
    path: Location | None = None
    """Weights to start from at step 0: a run, a checkpoint, a Hugging Face folder, an index, or a file of weights."""
    ema: Flag = False
    """Take the source's EMA in place of its weights."""
    exclude: Names = Field(default_factory=list)
    """Patterns of tensors that are not loaded."""
    rename: dict[str, str] = Field(default_factory=dict)
    """Prefixes of the source's names, and what replaces each."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.path is None:
            self.refuse_unused(("ema", "exclude", "rename"), "without init.path")
        return self


class Config(Section):
    """The settings of a run. Each section may be given as a dict. docs/reference/settings.md lists them all."""

    run_dir: Location | None = None
    """The run's folder or URL. In a file the default is runs/<file's stem>; in Python, null writes nothing."""
    seed: Whole = 0
    """Decides the initial weights, the order of samples and all random numbers."""
    duration: Length
    """How long to train: 1000 steps, 3 epochs, 2M samples, 1B tokens or 20 intervals."""
    interval: Interval = "1 epoch"
    """What "intervals" means."""
    stop_after: CadenceOrTime | None = None
    """Save and stop on reaching this point, or after this much time. The schedule is unchanged."""
    batch: Batch
    data: Data = Data()
    optimizer: Optimizer = Optimizer()
    schedule: Schedule = Schedule()
    clip: Clip = Clip()
    phases: dict[str, PhaseSettings] = Field(default_factory=dict)
    """By the names in `Task.phases`: what differs for each."""
    teachers: list[Teacher] = Field(default_factory=list)
    """Frozen submodules that follow others, after each update that is not skipped."""
    buffers: Literal["sequential", "averaged", "first-rank"] = "sequential"
    """Buffers that a forward updates. sequential: a micro-batch goes on from those that the one before left. averaged:
    each starts from the step's, and the step ends on their mean. first-rank: the first data rank's, as under DDP."""
    randomness: Literal["micro-batch", "sample"] = "micro-batch"
    """What seeds the random numbers of a forward and its loss. With sample, which `batch.micro: auto` implies, they are
    the same for any `batch.micro`."""
    precision: Literal["fp32", "bf16", "fp16", "fp64"] = "fp32"
    """bf16 and fp16 run under autocast on fp32 weights; fp16 scales the loss. fp64 casts model and inputs."""
    compile: Flag = False
    """Compile each block with `torch.compile`, and the built-in language model's head and loss."""
    tf32: Flag | None = None
    """Let a GPU's fp32 matrix products and convolutions round to TF32, or forbid it. null leaves PyTorch's flags."""
    channels_last: Flag = False
    """Keep the weights and activations of 2-D convolutions in the channels-last format."""
    deterministic: Flag = False
    """Use only kernels that give the same bits every time. Otherwise cuDNN times its kernels and takes the fastest."""
    exact: Flag = False
    """Give the same bits on single, ddp, zero, fsdp and pp, with any number of ranks."""
    max_skipped: Count = 25
    """This many non-finite steps in a row end the run with an error."""
    skip: Skip = Skip()
    ema: Ema | None = None
    """Keep an exponential moving average of the weights."""
    layout: str = "auto"
    """single, or factors such as ddp=2. One may be auto, and takes what the launched processes leave.
    auto alone is ddp=auto."""
    parallel: Parallel = Parallel()
    eval: Eval = Eval()
    log: Log = Log()
    checkpoint: Checkpoint = Checkpoint()
    resume: Resume = Resume()
    init: Init = Init()
    defaults: Defaults = "v0.2"
    """The release whose defaults the run has. A stored run keeps its own. Give a built-in `make_task` the same."""

    def __init__(self, /, **settings: Any) -> None:
        try:
            super().__init__(**settings)
        except ValidationError as error:
            raise explain(error, type(self)) from None
        self.on_layout(ParallelDims.parse(self.layout))
        for name in self.phases:
            self.recipe_of(name)

    @property
    def has_old_defaults(self) -> bool:
        """Whether the run began under release 0.1, and so keeps the results of that release."""
        return self.defaults == "v0.1"

    def recipe_of(self, phase: str | None) -> Recipe:
        recipe = Recipe(self.optimizer, self.schedule, self.clip)
        return recipe.overridden(phase, self.phases[phase]) if phase in self.phases else recipe

    def on_layout(self, dims: ParallelDims) -> Self:
        """With a whole batch split as these factors need. Refuses factors that the settings cannot run on."""
        batch = self.batch
        if batch.is_whole and (micro := micro_sizes(batch, self.parallel.pipeline_schedule, dims)[-1]) < batch.size:
            batch = batch.split_for_layout(micro)
        if self.exact:
            self._check_exact(dims)
            if batch.follows_layout:
                raise batch.refusal_to_split("under exact the bits depend on their size")
        return self.model_copy(update={"batch": batch})

    def _check_exact(self, dims: ParallelDims) -> None:
        if dims.tp or dims.cp or dims.ep or dims.deepspeed:
            raise InputError(
                f"exact is true, but {dims} sums in an order of its own.\nUse single, ddp, zero, fsdp or pp.", "exact"
            )
        rounding = {f"parallel.{k}": getattr(self.parallel, k) for k in ("param_dtype", "reduce_dtype", "cpu_offload")}
        for key, value in (rounding | {"channels_last": self.channels_last}).items() if dims.fsdp else ():
            if value:
                raise InputError(f"exact is true, but under fsdp {key} rounds in a way of its own. Remove one.", key)

    @field_validator("layout")
    @classmethod
    def _check_layout(cls, layout: str) -> str:
        ParallelDims.parse(layout)
        return layout

    @model_validator(mode="before")
    @classmethod
    def _imply_randomness(cls, given: Any) -> Any:
        batch = given.get("batch") if isinstance(given, dict) else None
        micro = batch.get("micro") if isinstance(batch, Mapping) else getattr(batch, "micro", None)
        return {"randomness": "sample"} | given if isinstance(micro, str) and micro == "auto" else given

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.batch.is_auto and self.randomness != "sample":
            raise Conflict(
                "randomness",
                "is micro-batch, under which batch.micro: auto would change the run. Set it to sample.",
            )
        if self.batch.is_auto and self.exact:
            raise Conflict("batch.micro", "is auto, but under exact the bits depend on it. Give a number.")
        if self.exact and self.parallel.sync_batchnorm:
            raise Conflict("exact", "is true, but parallel.sync_batchnorm depends on the layout. Turn one off.")
        best = self.checkpoint.best
        if best and best.metric.startswith("val_ema/") and self.ema is None:
            raise Conflict("checkpoint.best.metric", f"is {best.metric}, but the run has no EMA. Set ema.")
        return self


class FileConfig(Config):
    """The settings of a config file, which also name the code to run."""

    task: Name
    """language-model, image-classifier, a registered name, file.py:function or package.module:function."""
    task_args: Arguments = Field(default_factory=dict)
    """That function's keyword arguments. It is called under the run's seed."""
    hooks: Names = Field(default_factory=list)
    """Functions that each return a Hook, as file.py:function or package.module:function."""
