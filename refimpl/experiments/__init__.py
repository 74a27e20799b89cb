"""Which runs to do: a random search, and a comparison of every method on a user's data. `tables` has the papers'."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from .. import catalog, runs
from ..common.names import format_names
from ..common.schema import COMPARISON, HELD_OUT
from ..data import Dataset, datasets
from ..runs import Run

MAX_LEAVE_ONE_OUT_DOMAINS = 10  # with more labelled domains, they are held out in `FOLD_COUNT` folds
FOLD_COUNT = 3


def search_settings(method: str, draw: int, seed: int, kind: str = catalog.PIXELS) -> dict[str, Any]:
    """Return one configuration of a method's random search.

    Args:
        method: A name in `catalog.METHODS`.
        draw: The configuration's number. Draw 0 is the defaults, so its result is empty.
        seed: The run's seed.
        kind: The kind of data, one of `catalog.KINDS`.

    Returns:
        The settings that were drawn. It is empty for a method without a search space.
    """
    return catalog.get_entry(method).sample_settings(kind, draw, seed)


def repeat_run(run: Run, kind: str, seeds: Sequence[int], draw_count: int = 1) -> Iterator[Run]:
    """Yield a copy of `run` for each of `seeds` and each of `draw_count` configurations for data of this `kind`."""
    for seed, draw in itertools.product(seeds, range(draw_count)):
        settings = search_settings(run.method, draw, seed, kind)
        if draw == 0 or settings:
            yield replace(run, seed=seed, draw=draw, settings={**run.settings, **settings})


class _Problem(NamedTuple):
    """A choice of sources and targets: a run without its method, and its number of seeds."""

    run: Run
    seed_count: int


def comparison(
    base: Run,
    data_dir: str | Path | runs.DatasetCache = "data",
    seeds: int = 3,
    draws: int = 1,
    methods: Sequence[str] = (),
) -> list[Run]:
    """Return the runs that compare methods on one data set.

    The labelled domains also take turns as targets, which shows what to expect on a new domain without reading any
    label of a real target.

    Args:
        base: The data and every option but the method, which is ignored.
        data_dir: The directory of the downloaded data sets, or a cache of loaded ones.
        seeds: The number of seeds.
        draws: The number of configurations of each method's search; 1 is its defaults alone.
        methods: Names in `catalog.METHODS`. By default, all that can use the data: the adaptation methods if it has
            a taxonomy, and otherwise the generalization methods.
    """
    data = runs.DatasetCache.from_source(data_dir).load(base)
    adapts = bool(base.taxonomy or data.newick)
    problems = _list_problems(replace(base, study=COMPARISON), data, seeds, adapts)
    planned: list[Run] = []
    for method, problem in itertools.product(methods or _list_default_methods(adapts), problems):
        run = replace(problem.run, method=method)
        is_held_out_only = COMPARISON not in run.tables
        try:
            resolved = runs.resolve_run(replace(run, settings={}), data)
            if is_held_out_only:
                resolved.build_task()  # the remaining sources may have too few rows or classes
        except ValueError as error:
            is_optional_method = not methods and isinstance(error, runs.IncompatibleDataError)
            if is_held_out_only or is_optional_method:
                continue
            raise
        planned += repeat_run(run, resolved.kind, range(problem.seed_count), draws)
    if not planned:
        raise ValueError(f"no method can use {base.data} with these options: name one with --methods to see why")
    return planned


def _list_default_methods(adapts: bool) -> list[str]:
    """An entry with fixed settings is an ablation, which is a setting of its method."""
    return [
        name
        for name, entry in catalog.METHODS.items()
        if not entry.fixed and (entry.supports_adaptation if adapts else entry.supports_generalization)
    ]


def _list_problems(base: Run, data: Dataset, seed_count: int, adapts: bool) -> list[_Problem]:
    target_names = runs.to_name_tuple(base.targets) or datasets.get_dataset_defaults(base.data).targets
    sources, targets = runs.load_taxonomy(data, base).split_source_target(target_names)  # a name may be an inner node
    leaves_one_out = not targets and len(sources) <= MAX_LEAVE_ONE_OUT_DOMAINS
    fold_count = len(sources) if leaves_one_out else min(FOLD_COUNT, len(sources))
    if fold_count < 2 or (targets and base.split):
        return [_Problem(replace(base, tables=[COMPARISON]), seed_count)]
    folds = [[data.domains[index] for index in sources[start::fold_count]] for start in range(fold_count)]

    if targets:
        labelled = set(data.domain[data.is_labelled].unique().tolist())
        unscored = base.targets or [data.domains[index] for index in targets if index in labelled]
        real_targets = [data.domains[index] for index in targets]
        held_out = [replace(base, targets=real_targets + fold, unscored=unscored, tables=[HELD_OUT]) for fold in folds]
        problems = [_Problem(replace(base, tables=[COMPARISON]), seed_count), *(_Problem(run, 1) for run in held_out)]
    else:
        held_out = [replace(base, targets=fold, tables=[COMPARISON, HELD_OUT]) for fold in folds]
        problems = [_Problem(run, seed_count) for run in held_out]
    if adapts and data.task == "classification":  # adaptation can harm where a target's class proportions differ
        problems += [_Problem(replace(run, target_skew=True, tables=[HELD_OUT]), 1) for run in held_out]
    return problems


def filter_methods(planned: Sequence[Run], methods: Sequence[str]) -> list[Run]:
    """Return the runs in `planned` whose method is in `methods`, or all of them if `methods` is empty."""
    available = dict.fromkeys(run.method for run in planned)
    if unknown := [method for method in methods if method not in available]:
        raise ValueError(
            f"this sweep has no method {format_names(unknown)}: expected one of {format_names(available, 30)}"
        )
    return [run for run in planned if not methods or run.method in methods]


def apply_settings(planned: Sequence[Run], settings: Mapping[str, Any], cache: runs.DatasetCache) -> list[Run]:
    """Return each run with those of `settings` that its method has, in a study whose caption lists them.

    Raises `ValueError` for a setting that no method in `planned` has. `cache` loads the runs' data.
    """
    if not (planned and settings):
        return list(planned)
    free_settings = [runs.resolve_run(run, cache.load(run)).entry.get_free_settings() for run in planned]
    known = set().union(*free_settings)
    if unknown := [name for name in settings if name not in known]:
        expected = format_names(sorted(known), 50)
        raise ValueError(f"no method of this sweep has the setting {format_names(unknown)}; they have {expected}")
    suffix = "".join(f", {name}={value}" for name, value in sorted(settings.items()))
    changed = []
    for run, names in zip(planned, free_settings, strict=True):
        applicable = {name: value for name, value in settings.items() if name in names}
        changed.append(replace(run, study=run.study + suffix, settings={**run.settings, **applicable}))
    return changed
