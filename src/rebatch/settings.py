"""The settings of the library, the command and the config file, with their checks."""

from __future__ import annotations

import re
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, Literal, Self, TypeVar, get_args

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Discriminator,
    Field,
    FiniteFloat,
    Tag,
    ValidationError,
    model_validator,
)

from rebatch import host, limits
from rebatch.errors import UsageError, quoted, suggestion
from rebatch.providers import Provider, named

Axis = int | Literal["new", "shared"]
Claim = int | Literal["elementwise"]  # how an operator batches: on this axis, or on any
DataMode = Literal["auto", "single", "per-tensor"]
DATA_MODES: tuple[DataMode, ...] = get_args(DataMode)
S = TypeVar("S", bound="Settings")
DEFAULT_BATCH_SIZES = (1, 2, 3, 8, 64, 256)


def listed(value: Any) -> Any:
    """One value stands for a list of one."""
    return value if isinstance(value, list | tuple) else [value]


def _comma_listed(value: Any) -> Any:
    if isinstance(value, str):
        return [part for part in re.split(r"[,\s]+", value.strip("[]() ")) if part]
    return list(value) if isinstance(value, range) else listed(value)


def _no_boolean(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("expected a number")
    return value


def _no_thousands(value: Any) -> Any:
    if isinstance(value, str) and re.fullmatch(r"0\d\d", value):
        raise ValueError("a comma separates two sizes, so write a size such as 1024 without one")
    return value


def _provider(given: Any) -> str:
    return str(named(given))


def parse_axis(value: Any) -> Axis:
    text = str(value).strip().lower()
    if text in ("new", "shared"):
        return "new" if text == "new" else "shared"
    if not re.fullmatch(r"-?[0-9]+", text):
        raise ValueError("expected an axis number, 'new' or 'shared'")
    return int(text)


def _claim(value: Any) -> Claim:
    text = str(value).strip().lower()
    if text == "elementwise":
        return "elementwise"
    if not re.fullmatch(r"[0-9]+", text):
        raise ValueError("expected 'elementwise', or the number of an axis, counted from 0")
    return int(text)


def _below_one(budget: float) -> float:
    if budget >= 1:
        raise ValueError(
            "a budget of 1 or more would pass a model that is wholly wrong. It is a fraction, not "
            f"a percentage: for {budget:g} %, write {budget / 100:g}"
        )
    return budget


def _ascending(sizes: list[int]) -> list[int]:
    return sorted(set(sizes))


_Number = BeforeValidator(_no_boolean)
Positive = Annotated[float, _Number, Field(gt=0, allow_inf_nan=False)]
Tolerance = Annotated[float, _Number, Field(ge=0, allow_inf_nan=False)]
MaxError = Annotated[Positive, AfterValidator(_below_one)]
MaxFlips = Annotated[Tolerance, AfterValidator(_below_one)]
BatchSize = Annotated[
    int, _Number, BeforeValidator(_no_thousands), Field(ge=1, le=limits.MAX_BATCH)
]
Threads = Annotated[int, _Number, Field(ge=1, le=limits.MAX_THREADS)]
Effort = Annotated[Positive, Field(le=limits.MAX_EFFORT)]
Seed = Annotated[int, _Number, Field(ge=0)]
BatchSizes = Annotated[
    list[BatchSize], BeforeValidator(_comma_listed), Field(min_length=1), AfterValidator(_ascending)
]
UserPath = Annotated[Path, AfterValidator(Path.expanduser)]
Paths = Annotated[list[UserPath], BeforeValidator(listed)]
Providers = Annotated[
    list[Annotated[str, BeforeValidator(_provider)]],
    BeforeValidator(_comma_listed),
    Field(min_length=1),
]
Choice = bool | int | FiniteFloat | str
Axes = dict[str, Annotated[Axis, BeforeValidator(parse_axis)]]


class Settings(BaseModel):
    """A group of settings. An unknown key is an error, and an empty value means the default."""

    # Tensors and files are often named by a number. Settings reach the pipeline's jobs as JSON,
    # in which an infinite value would otherwise become null.
    model_config = ConfigDict(
        frozen=True, extra="forbid", coerce_numbers_to_str=True, ser_json_inf_nan="constants"
    )

    @model_validator(mode="before")
    @classmethod
    def _known_keys(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return {} if given is None else given
        for key in given:
            if key not in cls.model_fields:
                raise ValueError(
                    f"{key!r} is not a setting.{suggestion(str(key), cls.model_fields)} "
                    f"The settings here are {quoted(cls.model_fields, 30)}"
                )
        return {key: value for key, value in given.items() if value is not None}

    def part(self, kind: type[S], **changes: Any) -> S:
        """The settings of another group that this one has too."""
        common = {
            key: getattr(self, key) for key in kind.model_fields if key in type(self).model_fields
        }
        return kind.of(common | changes)

    @classmethod
    def of(cls, given: Any) -> Self:
        try:
            return cls.model_validate(given)
        except ValidationError as error:
            raise UsageError(" ".join(map(_describe, error.errors()[:3]))) from None


def _describe(problem: Any) -> str:
    key = ".".join(str(part) for part in problem["loc"] if part not in ("by name", "file"))
    message = problem["msg"].removeprefix("Value error, ")
    found = "" if isinstance(problem["input"], dict) else f" (found {problem['input']!r:.80})"
    return f"{key}: {message}{found}." if key else f"{message}{found}."


class RuntimeSettings(Settings):
    threads: Threads | None = None
    providers: Providers = ["cpu"]
    custom_op_libraries: Paths = []

    @cached_property
    def granted_threads(self) -> int:
        return host.usable_threads(self.threads)

    @property
    def provider(self) -> Provider:
        """The first of the `providers`, which runs a model once one way has been chosen."""
        return named(self.providers[0])

    @property
    def alternatives(self) -> dict[str, list[str]]:
        """The ways to run a model that `providers` allows, each under its provider's plain name.

        onnxruntime's providers together are one way, in which each takes the nodes that those
        before it cannot run. Each other provider is a way of its own.
        """
        ways: dict[str, list[str]] = {}
        for name in dict.fromkeys(self.providers):
            provider = named(name)
            ways.setdefault("" if provider.in_onnxruntime else provider.name, []).append(name)
        return {named(way[0]).name: way for way in ways.values()}

    def choosing(self, provider: str | None) -> Self:
        """These settings with one of the `alternatives`: this one if allowed, or else the first."""
        ways = self.alternatives
        chosen = ways.get(provider or "") or next(iter(ways.values()))
        return self.model_copy(update={"providers": chosen})

    def on_onnxruntime(self) -> Self:
        """These settings with only onnxruntime's providers. An original is always run with them."""
        others = [name for name in self.providers if named(name).in_onnxruntime]
        return self.model_copy(update={"providers": others or ["cpu"]})


class LoadSettings(RuntimeSettings):
    batch: Annotated[int, _Number, Field(ge=0, le=limits.MAX_BATCH)] | None = None
    axes: Axes = {}
    shares: bool | None = None


class ConvertSettings(Settings):
    axes: Axes = {}
    state: dict[str, str | None] = {}
    pad_ragged: bool = False
    forbid_loops: bool = False
    loop_all: bool = False  # run the original as it is, once for each row
    operators: dict[str, Annotated[Claim, BeforeValidator(_claim)]] = {}


class Distribution(Settings):
    """Values between two bounds, or out of a list."""

    low: FiniteFloat | None = None
    high: FiniteFloat | None = None
    choices: Annotated[list[Choice], BeforeValidator(listed), Field(min_length=1)] | None = None

    @model_validator(mode="after")
    def _check(self) -> Self:
        if (self.low is None) != (self.high is None) or (self.low or 0) > (self.high or 0):
            raise ValueError("expected both `low` and `high`, with low <= high")
        if self.low is not None and self.choices:
            raise ValueError("expected either `low` and `high`, or `choices`")
        return self


def _as_choices(value: Any) -> Any:
    return value if isinstance(value, dict | Distribution) else {"choices": value}


class InputSpec(Distribution):
    columns: dict[int, Annotated[Distribution, BeforeValidator(_as_choices)]] = {}
    shape: list[Annotated[int, Field(ge=0)]] | None = None


def _input_spec(value: Any) -> Any:
    if isinstance(value, InputSpec):
        return value
    if isinstance(value, list):
        raise ValueError(
            f"a list is ambiguous here: write {{low: .., high: ..}} or {{choices: {value}}}"
        )
    return _as_choices(value)


Inputs = Annotated[
    Annotated[UserPath, Tag("file")]
    | Annotated[dict[str, Annotated[InputSpec, BeforeValidator(_input_spec)]], Tag("by name")],
    Discriminator(lambda value: "file" if isinstance(value, str | Path) else "by name"),
]


class ModelSettings(ConvertSettings):
    """What a user may say about one model."""

    inputs: Inputs = {}
    rtol: Tolerance | None = None
    atol: Tolerance | None = None
    # The error budget, which lets tuning lower the precision.
    max_error: MaxError | None = None
    max_flips: MaxFlips | None = None

    @property
    def has_budget(self) -> bool:
        return self.max_error is not None or self.max_flips is not None

    def without_budget(self) -> Self:
        return self.model_copy(update={"max_error": None, "max_flips": None})


class VerifySettings(ModelSettings, RuntimeSettings):
    batch_sizes: BatchSizes | None = None  # checked on top of the default sweep
    seed: Seed = 0
    effort: Effort | None = None  # verification takes this many times its usual rows and sizes


class Measuring(Settings):
    seconds: Positive = 1.5  # the most that one timing of a point takes
    thread_sweep: bool = False
    memory: bool = True
    enabled: bool = True  # whether the pipeline has this stage

    @model_validator(mode="before")
    @classmethod
    def _from_switch(cls, given: Any) -> Any:
        """`true` and `false` stand for the value of `enabled`."""
        is_switch = str(given).lower() in ("true", "false")
        return {"enabled": given} if is_switch else given


class BenchSettings(VerifySettings):
    deadline_ms: Positive = 20.0
    benchmark: Measuring = Measuring()


class TuningTarget(Settings):
    batch: BatchSize = 256
    seconds: Positive = 15.0
    shares: bool = True  # False for a file that will be run without the runner


class Optimizing(Settings):
    inline: bool = True  # local functions, ahead of onnxscript's optimizer
    level: Literal["basic", "extended", "all"] = "basic"
    aot_inlining: bool = True  # onnxruntime's own inlining of functions


def _switch(value: Any) -> Any:
    """`true` turns a stage on with its defaults, and `false` leaves it off."""
    text = str(value).lower()
    return {} if text == "true" else None if text == "false" else value


Tune = Annotated[TuningTarget | None, BeforeValidator(_switch)]
Optimize = Annotated[Optimizing | None, BeforeValidator(_switch)]


class TuneSettings(VerifySettings):
    tune: Tune = None
    external_data: DataMode = "auto"

    @property
    def target(self) -> TuningTarget:
        return self.tune or TuningTarget()

    def with_tuned_batch(self) -> TuneSettings:
        """The settings for verifying a tuned file, which add the size that it is tuned for."""
        return self.part(TuneSettings, batch_sizes=[*(self.batch_sizes or ()), self.target.batch])


class OptimizeSettings(VerifySettings):
    optimize: Optimize = None
    external_data: DataMode = "auto"


class CheckpointSettings(ModelSettings):
    """What a user may say about one model of the pipeline."""

    allow_nan: bool = False  # publish it even if its weights put NaN into every row
    max_drift: Positive | None = None  # the most that its outputs may differ from the last one's
    time_every_model: bool = False  # do not take the plan and the timings of its series


class JobSettings(BenchSettings, TuneSettings, OptimizeSettings, CheckpointSettings):
    """All that decides one model's results."""

    @model_validator(mode="after")
    def _tuned_to_choose_a_provider(self) -> Self:
        if self.tune is None and len(self.alternatives) > 1:
            return self.model_copy(update={"tune": TuningTarget()})
        return self


class ApplySettings(VerifySettings):
    columns: dict[str, Annotated[list[str], BeforeValidator(listed), Field(min_length=1)]] = {}
    shard_rows: Annotated[int, _Number, Field(ge=1)] | None = None
    original: UserPath | None = None
    cores: Threads | None = None


class Factory(Settings):
    """A function that returns a PyTorch module and its example inputs for one row."""

    factory: Annotated[str, Field(pattern=r"^.+:\w+$")]  # `nets.py:build` or `package.nets:build`
    weights: UserPath | None = None
    name: Annotated[str, Field(pattern=r"^[^/\\.][^/\\]*$")] | None = None
    arguments: dict[str, Any] = {}
    export: dict[str, Any] = {}

    @property
    def file(self) -> Path | None:
        where = self.factory.rpartition(":")[0]
        return Path(where) if where.endswith(".py") else None
