"""The methods by name, with their defaults and the data that they accept. No other module tells methods apart."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from . import baselines, fond, tsda
from .common.names import format_names
from .game import Game
from .method import BaseConfig, Method
from .method.search import SearchTrial
from .training.tasks import AdaptationTask, BaseTask, GeneralizationTask
from .variants import fond_plus, legacy, linear, released, released_data, trees, tsda_plus

Settings = Mapping[str, Any]

# The kinds of input that a method can receive. Models store these strings.
PIXELS = "pixels"  # images, through a pretrained backbone that is fine-tuned
SMALL_CNN = "small-cnn"  # images, through a small network trained from scratch
FROZEN = "frozen"  # the features of a frozen backbone or encoder
TABLE = "table"  # up to MAX_NARROW_FEATURE_COUNT columns
WIDE = "wide"  # more columns
USER_ENCODER = "encoder"  # any input, through the user's encoder, which is trained
KINDS = (PIXELS, SMALL_CNN, FROZEN, TABLE, WIDE, USER_ENCODER)
FEATURES = (FROZEN, TABLE, WIDE)
MAX_NARROW_FEATURE_COUNT = 64

ALWAYS = "always"  # the key in `Entry.defaults` that applies to every run


class Family(NamedTuple):
    """A protocol that methods follow.

    Attributes:
        name: The value of `family` in a record.
        adapts: Whether training reads a taxonomy and the targets' unlabelled rows.
        task_class: Splits the data, and fits and scores a method.
        defaults: The settings of the family's networks, by kind of input.
    """

    name: str
    adapts: bool
    task_class: type[BaseTask]
    defaults: Mapping[str, Settings]


_SMALL_NETWORK_DEFAULTS = {"steps": 1000, "lr": 1e-3, "eval_every": 100}
GENERALIZING = Family(
    name="generalization",
    adapts=False,
    task_class=GeneralizationTask,
    defaults={
        SMALL_CNN: {"steps": 600, "lr": 2e-3, "eval_every": 100, "batch_size": 16},
        FROZEN: {"steps": 300, "lr": 3e-4, "eval_every": 50},
        TABLE: _SMALL_NETWORK_DEFAULTS,
        WIDE: _SMALL_NETWORK_DEFAULTS,
        USER_ENCODER: _SMALL_NETWORK_DEFAULTS,
    },
)
_WIDE_DEFAULTS = {"steps": 200, "lr": 1e-3, "lr_d": 1e-3}  # many features are overfitted quickly
ADAPTING = Family(
    name="adaptation",
    adapts=True,
    task_class=AdaptationTask,
    defaults={WIDE: _WIDE_DEFAULTS, FROZEN: _WIDE_DEFAULTS, USER_ENCODER: {"lr": 3e-3, "lr_d": 3e-3}},
)
# The same protocols, for the methods that are fitted without gradient steps.
_FITTED_GENERALIZING = GENERALIZING._replace(defaults=dict.fromkeys(KINDS, {"steps": 1}))
_FITTED_ADAPTING = ADAPTING._replace(defaults=_FITTED_GENERALIZING.defaults)


@dataclass(frozen=True)
class Entry:
    """A method as a run names it.

    Attributes:
        title: The name in reports.
        method: The class.
        families: The protocols that it follows. By default a `Game` adapts, and any other class generalizes.
        defaults: Settings that override the family's. The keys, in increasing priority, are `ALWAYS`, a family's name,
            a kind of input and a benchmark.
        authors: The settings of configuration 0 in the paper's protocol, where our defaults differ.
        fixed: The settings that define an ablation, which cannot be changed.
        pinned: The settings that only the user may change, and no family, budget or search.
        reads: The kinds of input that it accepts. With `FEATURES`, its encoder only standardises.
        fewest_sources: The minimum number of source domains.
        max_class_count: The limit on the number of classes, if there is one.
        on_features: The entry that replaces this one for `FEATURES`.
        previous_versions: By `Method.version`, the classes that load saved models which `method` no longer can.
    """

    title: str
    method: type[Method]
    families: tuple[Family, ...] = ()
    defaults: Mapping[str, Settings] = field(default_factory=dict)
    authors: Settings = field(default_factory=dict)
    fixed: Settings = field(default_factory=dict)
    pinned: tuple[str, ...] = ()
    reads: tuple[str, ...] = KINDS
    fewest_sources: int = 1
    max_class_count: int | None = None
    on_features: "Entry | None" = None
    previous_versions: Mapping[int, type[Method]] = field(default_factory=dict)

    @property
    def supports_adaptation(self) -> bool:
        return self.get_family(adapts=True).adapts

    @property
    def supports_generalization(self) -> bool:
        return not self.get_family(adapts=False).adapts

    def get_family(self, adapts: bool) -> Family:
        """Return the method's family. `adapts` decides only if it has both."""
        if not self.families:
            return ADAPTING if issubclass(self.method, Game) else GENERALIZING
        return next((family for family in self.families if family.adapts == adapts), self.families[0])

    def for_kind(self, kind: str) -> "Entry":
        """Return the entry that handles this `kind` of input."""
        return self.on_features if self.on_features and kind in FEATURES else self

    def get_free_settings(self) -> set[str]:
        """Return the names of the settings that the user may change."""
        return {setting.name for setting in dataclasses.fields(self.method.Config)} - self.fixed.keys()

    def filter_settings(self, settings: Settings) -> dict[str, Any]:
        """Return those of a family's, a budget's or a search's `settings` that apply to this method."""
        names = self.get_free_settings() - set(self.pinned)
        return {name: value for name, value in settings.items() if name in names}

    def build_config(self, family: Family, kind: str, benchmark: str | None, settings: Settings) -> BaseConfig:
        """Return the method's config for a run of `family` on this `kind` of input and `benchmark`.

        `settings`, whose values may be text, override this entry's defaults, which override the family's.
        """
        values = self.filter_settings(family.defaults.get(kind, {}))
        for key in (ALWAYS, family.name, kind, benchmark or ""):
            values |= self.defaults.get(key, {})
        types = {setting.name: type(setting.default) for setting in dataclasses.fields(self.method.Config)}
        for name, value in settings.items():
            if name not in types:
                raise ValueError(f"{self.title} has no setting {name!r}; it has {format_names(types, 30)}")
            values[name] = _parse_setting(name, value, types[name])
            if name in self.fixed and values[name] != self.fixed[name]:
                raise ValueError(f"{self.title} is defined by {name}={self.fixed[name]}, got {value!r}")
        return self.method.Config(**values | dict(self.fixed))

    def sample_settings(self, kind: str, draw: int, seed: int) -> dict[str, Any]:
        """Return configuration number `draw` of the random search with `seed`, for this `kind` of input.

        It is empty for draw 0, which stands for the defaults, and for a method without a search space.
        """
        if draw == 0:
            return {}
        entry = self.for_kind(kind)
        config = entry.build_config(entry.get_family(adapts=False), kind, None, {})
        return entry.filter_settings(config.sample_search_space(SearchTrial(draw, seed, config.lr)))


def _parse_setting(name: str, value: object, value_type: type) -> Any:
    try:
        if value_type is bool:
            return {"true": True, "false": False}[str(value).lower()]
        return value_type(str(value))
    except (KeyError, ValueError):
        expected = "true or false" if value_type is bool else f"a value of type {value_type.__name__}"
        raise ValueError(f"{name} takes {expected}, got {value!r}") from None


_LINEAR = Entry(
    "Linear",
    linear.Linear,
    families=(_FITTED_GENERALIZING, _FITTED_ADAPTING),
    defaults={GENERALIZING.name: {"balanced": True}},
    reads=FEATURES,
)
_SKLEARN_BASELINES = {
    "linear": _LINEAR,
    "extra-trees": dataclasses.replace(_LINEAR, title="Extra trees", method=trees.ExtraTrees),
    "boosting": dataclasses.replace(_LINEAR, title="Boosting", method=trees.Boosting, max_class_count=100),
}
# With the authors' loss weights, CAD, Transfer and FOND do not learn in a short run. Source validation chose ours.
_FOND = Entry(
    "FOND",
    fond.FOND,
    defaults={ALWAYS: {"lambda_fair": 0.1}},
    authors={"lambda_fair": fond.FOND.Config.lambda_fair, "alpha": 1, "beta": 1},
)
GENERALIZATION = {
    **_SKLEARN_BASELINES,
    "erm": Entry("ERM", baselines.ERM),
    "coral": Entry("CORAL", baselines.CORAL, fewest_sources=2),
    "mldg": Entry("MLDG", baselines.MLDG, fewest_sources=2),
    "arm": Entry("ARM", baselines.ARM, pinned=("batch_size",), reads=(PIXELS, SMALL_CNN, USER_ENCODER)),
    "selfreg": Entry("SelfReg", baselines.SelfReg),
    "cad": Entry(
        "CAD",
        baselines.CAD,
        defaults={ALWAYS: {"lambda_cad": 1e-4}},
        authors={"lambda_cad": baselines.CAD.Config.lambda_cad},
    ),
    "transfer": Entry(
        "Transfer",
        baselines.Transfer,
        defaults={ALWAYS: {"lambda_gap": 0.1}},
        authors={"lambda_gap": baselines.Transfer.Config.lambda_gap},
    ),
    "fond": _FOND,
    "fond-f": dataclasses.replace(_FOND, title="FOND\\F", fixed={"lambda_fair": 0.0}),
    "fond-fb": dataclasses.replace(_FOND, title="FOND\\FB", fixed={"lambda_fair": 0.0, "beta": 1.0}),
    "fond-fba": dataclasses.replace(_FOND, title="FOND\\FBA", fixed={"lambda_fair": 0.0, "beta": 1.0, "alpha": 1.0}),
    "fond+": Entry(
        "FOND+",
        fond_plus.FONDPlus,
        on_features=Entry("FOND+", fond_plus.FONDPlusOnFeatures, (_FITTED_GENERALIZING,), reads=FEATURES),
    ),
}
ADAPTATION = {
    **_SKLEARN_BASELINES,
    "linear-by-domain": Entry("Linear by domain", linear.LinearByDomain, (_FITTED_ADAPTING,), reads=FEATURES),
    "source-only": Entry("Source-Only", baselines.SourceOnly),
    "dann": Entry("DANN", baselines.DANN),
    "cdann": Entry("CDANN", baselines.CDANN),
    "adda": Entry("ADDA", baselines.ADDA),
    "mdd": Entry("MDD", baselines.MDD),
    "grda": Entry("GRDA", baselines.GRDA),
    "tsda": Entry("TSDA", tsda.TSDA),
    "tsda-released": Entry(
        "TSDA (released)",
        released.ReleasedTSDA,
        families=(ADAPTING._replace(task_class=released_data.ReleasedTask, defaults={}),),
        defaults=released.BENCHMARK_SETTINGS,
    ),
    "tsda+": Entry(
        "TSDA+", tsda_plus.TSDAPlus, (_FITTED_ADAPTING,), reads=FEATURES, previous_versions={1: legacy.TSDAPlusV1}
    ),
}
METHODS = GENERALIZATION | ADAPTATION


def get_entry(name: str) -> Entry:
    """Return the entry of the method `name`, or raise a `ValueError` that lists the methods."""
    if name not in METHODS:
        raise ValueError(f"unknown method {name!r}: choose from {format_names(METHODS, 30)}")
    return METHODS[name]
