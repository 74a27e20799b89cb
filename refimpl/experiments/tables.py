"""The runs behind each table of results: the papers' tables at each budget, and this package's own."""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace

from .. import catalog
from ..catalog import ADAPTATION, FROZEN, GENERALIZATION, PIXELS, TABLE, WIDE, Settings
from ..common import papers
from ..common.names import format_names
from ..common.schema import VariantKind
from ..data import datasets, shipped
from ..runs import FLAT_TAXONOMY, Run
from . import repeat_run
from .budgets import STANDARD_ON_CPU, Budget, Repetitions

DINO_BACKBONE = "vit_small_patch14_dinov2.lvd142m"
# For TSDA's images, where the authors' features are unavailable. It has their width of 4,096, and was selected by
# leave-one-source-out accuracy on CUB-DT.
FALLBACK_BACKBONE = "vgg16.tv_in1k"


@dataclass(frozen=True)
class Variant:
    """A method, an ablation of it, or a control that replaces its taxonomy.

    Attributes:
        method: A name in `catalog.METHODS`.
        kind: How it differs from the plain method.
        caption: What a report prints after the method's title.
        settings: The settings that make the ablation.
    """

    method: str
    kind: VariantKind = ""
    caption: str = ""
    settings: Settings = field(default_factory=dict)

    def create_run(self, data: str, study: str, base_settings: Settings, shuffle_seed: int = 1) -> Run:
        """Return its run on `data`, with those of `base_settings` that the method has."""
        return Run(
            self.method,
            data,
            taxonomy=FLAT_TAXONOMY if self.kind == "flat-taxonomy" else None,
            shuffle=shuffle_seed if self.kind == "shuffled-taxonomy" else 0,
            settings=catalog.get_entry(self.method).filter_settings(base_settings) | dict(self.settings),
            study=study,
            variant=self.caption,
            variant_kind=self.kind,
        )


def _create_taxonomy_controls(method: str) -> list[Variant]:
    return [
        Variant(method),
        Variant(method, "flat-taxonomy", "on a flat tree"),
        Variant(method, "shuffled-taxonomy", "on a shuffled tree"),
    ]


LINEAR_BASELINES = [Variant("linear"), Variant("linear-by-domain")]
FOND_ABLATIONS = [
    Variant("fond+", "ablation", "without the prior", {"prior": False}),
    Variant("fond+", "ablation", "without style augmentation", {"restyle": 0.0, "outline": 0.0}),
    Variant("fond+", "ablation", "with one learning rate", {"encoder_rate": 1.0, "head_rate": 1.0}),
]
TSDA_ABLATIONS = [
    *_create_taxonomy_controls("tsda+"),
    Variant("tsda+", "ablation", "without stacking", {"stacking": False}),
    Variant("tsda+", "ablation", "without the mixture", {"mixture": False}),
]
TSDA_DANN_VARIANTS = [*LINEAR_BASELINES, *_create_taxonomy_controls("dann"), *_create_taxonomy_controls("tsda")]


def _repeat_for_each_target(
    run: Run, kind: str, budget: Budget, splits: Sequence[str] = ("high", "low")
) -> Iterator[Run]:
    targets = datasets.get_dataset_defaults(run.data).targets or papers.IMAGES[run.data].domains
    seeds = range(budget.generalization.seed_count)
    for split, target in itertools.product(splits, targets):
        yield from repeat_run(
            replace(run, split=split, targets=[target]), kind, seeds, budget.generalization.draw_count
        )


def _list_generalization_methods(kind: str) -> list[str]:
    """A pretrained backbone can be frozen for a method that reads only features; the small CNN cannot."""
    available_kinds = {kind, FROZEN} if kind == PIXELS else {kind}
    return [name for name, entry in GENERALIZATION.items() if available_kinds.intersection(entry.reads)]


def _apply_authors_settings(run: Run) -> Run:
    entry = catalog.get_entry(run.method)
    return replace(run, settings={**run.settings, **entry.filter_settings(entry.authors)})


def _plan_fond_table(budget: Budget) -> Iterator[Run]:
    for data, method in itertools.product(budget.datasets["fond2"], _list_generalization_methods(budget.image_kind)):
        run = Variant(method).create_run(data, budget.study, budget.image_settings)
        if budget.use_authors_settings:
            run = _apply_authors_settings(run)
        yield from _repeat_for_each_target(replace(run, image_size=budget.image_size), budget.image_kind, budget)


def _plan_fond_ablation(budget: Budget) -> Iterator[Run]:
    for variant in [Variant("linear"), Variant("erm"), Variant("fond+"), *FOND_ABLATIONS]:
        run = variant.create_run("pacs", budget.study, budget.image_settings)
        yield from _repeat_for_each_target(replace(run, image_size=budget.image_size), PIXELS, budget, ["high"])


def _plan_fond_at_224_pixels(budget: Budget) -> Iterator[Run]:
    for method in ("linear", "fond+"):
        run = Variant(method).create_run("pacs", "FOND+ at 224 px", STANDARD_ON_CPU.image_settings)
        yield from _repeat_for_each_target(replace(run, image_size=224), PIXELS, budget)


def _plan_fond_at_full_length(budget: Budget) -> Iterator[Run]:
    """Ordered by seed and target, so that an interrupted sweep leaves complete pairs of methods."""
    planned: list[Run] = []
    for method in ("erm", "fond", "fond+"):
        run = Run(method, "pacs", image_size=224, study="PACS High at full length")
        planned += _repeat_for_each_target(run, PIXELS, budget, ["high"])
    yield from sorted(planned, key=lambda run: (run.seed, run.draw, run.targets))


def _plan_fond_protocol(budget: Budget) -> Iterator[Run]:
    for method in _list_generalization_methods(FROZEN):
        run = Run(method, "pacs", freeze=True, study="the protocol on a frozen ResNet-18")
        yield from _repeat_for_each_target(_apply_authors_settings(run), FROZEN, budget)


def _plan_frozen_dino(budget: Budget) -> Iterator[Run]:
    for method in ("linear", "erm", "fond", "fond+"):
        run = Run(method, "pacs", backbone=DINO_BACKBONE, freeze=True, study="frozen DINOv2")
        yield from _repeat_for_each_target(run, FROZEN, budget)
        for control in _repeat_for_each_target(run, FROZEN, budget, ["high"]):  # other classes are linked
            yield replace(control, shuffle=1 + control.seed, study="frozen DINOv2, random class splits")


def _plan_adaptation_runs(
    variant: Variant,
    data: str,
    study: str,
    max_settings: Settings,
    seeds: Sequence[int],
    draw_count: int,
    shuffle_seed: int = 1,
) -> Iterator[Run]:
    """The runs of `variant` on `data`. A default setting above its bound in `max_settings` is lowered to it."""
    entry = catalog.get_entry(variant.method)
    kind = WIDE if data in ("imagenet-dt", "cub-dt") else TABLE
    defaults = entry.build_config(entry.get_family(adapts=True), kind, data.removesuffix("-authors"), {})
    lowered = {name: bound for name, bound in max_settings.items() if getattr(defaults, name, bound) > bound}
    return repeat_run(variant.create_run(data, study, lowered, shuffle_seed), kind, seeds, draw_count)


def _plan_tsda_table(table: str, budget: Budget) -> Iterator[Run]:
    seeds = range(budget.adaptation.seed_count)
    for data, method in itertools.product(budget.datasets[table], ADAPTATION):
        max_settings = budget.max_settings.get(data, {})
        yield from _plan_adaptation_runs(
            Variant(method), data, budget.study, max_settings, seeds, budget.adaptation.draw_count
        )


def _plan_shipped_tasks(study: str, variants: Sequence[Variant], budget: Budget) -> Iterator[Run]:
    """Each seed draws its own source domains."""
    for seed, name in itertools.product(range(budget.adaptation.seed_count), shipped.TASK_KINDS):
        for task_kind, variant in itertools.product(shipped.TASK_KINDS[name], variants):
            data = f"{name}:{task_kind}:{shipped.FIRST_FRESH_DRAW + seed}"
            yield from _plan_adaptation_runs(
                variant, data, study, {"width": 64}, [seed], budget.adaptation.draw_count, shuffle_seed=1 + seed
            )


def _plan_real_tables(budget: Budget) -> Iterator[Run]:
    return _plan_shipped_tasks("real tables", [Variant(method) for method in ADAPTATION], budget)


@dataclass(frozen=True)
class Experiment:
    """The runs behind one table.

    Attributes:
        plan_runs: Yields them for a budget.
        repetitions: Replaces the budget's repetitions, if set.
        belongs_to_budget: Whether a report shows them among the papers' tables of that budget.
    """

    plan_runs: Callable[[Budget], Iterator[Run]]
    repetitions: Repetitions | None = None
    belongs_to_budget: bool = False


EXPERIMENTS = {
    "fond1": Experiment(lambda _: iter(()), belongs_to_budget=True),  # counted from the class lists, without a run
    "fond2": Experiment(_plan_fond_table, belongs_to_budget=True),
    "tsda1": Experiment(functools.partial(_plan_tsda_table, "tsda1"), belongs_to_budget=True),
    "tsda2": Experiment(functools.partial(_plan_tsda_table, "tsda2"), belongs_to_budget=True),
    "tsda3": Experiment(functools.partial(_plan_tsda_table, "tsda3"), belongs_to_budget=True),
    "real": Experiment(_plan_real_tables, Repetitions(2)),
    "tsda-ablation": Experiment(
        functools.partial(_plan_shipped_tasks, "real tables", LINEAR_BASELINES + TSDA_ABLATIONS), Repetitions(2)
    ),
    "tsda-dann": Experiment(
        functools.partial(_plan_shipped_tasks, "TSDA against DANN", TSDA_DANN_VARIANTS), Repetitions(2, 3)
    ),
    "fond-protocol": Experiment(_plan_fond_protocol, Repetitions(3, 5)),
    "frozen": Experiment(_plan_frozen_dino, Repetitions(3)),
    "fond-ablation": Experiment(_plan_fond_ablation, Repetitions(3), belongs_to_budget=True),
    "fond-224": Experiment(_plan_fond_at_224_pixels, Repetitions(1)),
    "fond-full": Experiment(_plan_fond_at_full_length, Repetitions(3)),
}


def plan_tables(
    budget: Budget, tables: Sequence[str] = (), seed_count: int | None = None, draw_count: int | None = None
) -> list[Run]:
    """Return the runs behind tables of results.

    Args:
        budget: The data sets, sizes and repetitions.
        tables: Names in `EXPERIMENTS`. By default, the papers' tables and the budget's `extra_tables`.
        seed_count: Replaces the number of seeds, if set.
        draw_count: Replaces the number of searched configurations, if set.
    """

    def override(repetitions: Repetitions) -> Repetitions:
        return Repetitions(seed_count or repetitions.seed_count, draw_count or repetitions.draw_count)

    planned = []
    for name in tables or ["fond1", *budget.datasets, *budget.extra_tables]:
        if name not in EXPERIMENTS:
            raise ValueError(f"unknown table {name!r}: expected one of {format_names(EXPERIMENTS, 30)}")
        experiment = EXPERIMENTS[name]
        adjusted = replace(
            budget,
            generalization=override(experiment.repetitions or budget.generalization),
            adaptation=override(experiment.repetitions or budget.adaptation),
        )
        budget_name = budget.name if experiment.belongs_to_budget else ""
        planned += [replace(run, budget=budget_name, tables=[name]) for run in experiment.plan_runs(adjusted)]
    return planned
