"""Budgets: how much computation the papers' tables get."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from ..catalog import PIXELS, SMALL_CNN, Settings
from ..common import papers
from ..common.names import format_names


@dataclass(frozen=True)
class Repetitions:
    """How often a method is trained on one problem: `seed_count` seeds times `draw_count` configurations."""

    seed_count: int
    draw_count: int = 1


@dataclass(frozen=True)
class Budget:
    """The data sets, sizes and repetitions of one reproduction.

    Attributes:
        name: The name on the command line.
        study: The caption of its tables in a report.
        generalization: Repetitions on the image benchmarks.
        adaptation: Repetitions on the data sets with a taxonomy.
        datasets: The data sets of each of the papers' tables.
        image_kind: `catalog.PIXELS` for a pretrained backbone, or `catalog.SMALL_CNN`.
        image_size: The side of the images in pixels.
        image_settings: Settings for every generalization method that has them.
        max_settings: By data set, upper bounds on the adaptation methods' default settings.
        use_authors_settings: Whether draw 0 has the authors' values in place of this package's defaults.
        extra_tables: Tables that are run beside the papers'.
        keep_models: Whether each run's model is saved beside its record.
    """

    name: str
    study: str
    generalization: Repetitions
    adaptation: Repetitions
    datasets: Mapping[str, Sequence[str]] = field(default_factory=lambda: papers.TABLE_SETS)
    image_kind: str = PIXELS
    image_size: int = 224
    image_settings: Settings = field(default_factory=dict)
    max_settings: Mapping[str, Settings] = field(default_factory=dict)
    use_authors_settings: bool = False
    extra_tables: Sequence[str] = ("real",)
    keep_models: bool = False


QUICK = Budget(
    name="quick",
    study="quick",
    generalization=Repetitions(seed_count=1),
    adaptation=Repetitions(seed_count=1),
    datasets={"fond2": ["shapes"], "tsda1": ["activity"], "tsda2": ["seasons", "vowels"], "tsda3": ["dt14", "dt40"]},
    image_kind=SMALL_CNN,
    image_size=16,
    image_settings={"steps": 150},
    max_settings=dict.fromkeys(["activity", "seasons", "vowels", "dt14", "dt40"], {"width": 64, "steps": 250}),
    extra_tables=(),
    keep_models=True,
)
STANDARD = Budget(
    name="standard",
    study="standard",
    generalization=Repetitions(seed_count=1),
    adaptation=Repetitions(seed_count=5),
    image_settings={"steps": 1000},
)
STANDARD_ON_CPU = replace(
    STANDARD,
    study="standard, CPU",
    image_size=112,
    image_settings={"steps": 150, "batch_size": 16, "lr": 1e-4, "eval_every": 0},
    max_settings=dict.fromkeys(["imagenet-dt", "cub-dt"], {"width": 256}),
)
PAPER = Budget(
    name="paper",
    study="paper",
    generalization=Repetitions(seed_count=3, draw_count=5),
    adaptation=Repetitions(seed_count=10, draw_count=10),
    use_authors_settings=True,
)


def get_budget(name: str, *, has_gpu: bool) -> Budget:
    """Return the budget called `name`. Without a GPU, `standard` uses smaller images and fewer steps."""
    budgets = {"quick": QUICK, "standard": STANDARD if has_gpu else STANDARD_ON_CPU, "paper": PAPER}
    if name not in budgets:
        raise ValueError(f"budget must be one of {format_names(budgets)}, got {name!r}")
    return budgets[name]
