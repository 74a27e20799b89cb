"""What each command does with its parsed arguments. A command imports only the modules that it uses."""

__lazy_modules__ = [
    "torch",
    "refimpl",
    "refimpl.data",
    "refimpl.experiments",
    "refimpl.model",
    "refimpl.ops",
    "refimpl.report",
    "refimpl.sweep",
    "refimpl.training",
]

import importlib
import json
import logging
import sys
from argparse import Namespace
from pathlib import Path
from typing import Any

import torch

from . import experiments, ops, report, runs
from .common.files import write_atomically
from .data import Dataset, datasets, sources
from .experiments import budgets, tables
from .model import Model
from .ops import build
from .report import formats, summary
from .sweep import downloads, slurm, sweep
from .training import devices

log = logging.getLogger("refimpl")

# The options that are fields of `Run`, and that a budget fixes.
RUN_OPTIONS = (
    "task",
    "targets",
    "split",
    "taxonomy",
    "encoder",
    "backbone",
    "freeze",
    "image_size",
    "skip_unreadable",
    "label_column",
    "domain_columns",
    "ignore_columns",
    "keep_labels",
)


def _get_run_options(args: Namespace) -> dict[str, Any]:
    return {name: getattr(args, name) for name in RUN_OPTIONS if getattr(args, name)}


def _get_settings(args: Namespace) -> dict[str, Any]:
    settings = dict(args.set)
    if args.steps is not None:
        settings["steps"] = args.steps
    return settings


def run_train(args: Namespace) -> None:
    """Train one method, print its metrics as JSON, and write its predictions if they were requested."""
    _check_output_is_not_input(args.predictions, Path(args.data))
    run = runs.Run(args.method, args.data, **_get_run_options(args), seed=args.seed, settings=_get_settings(args))
    record = runs.train_run(run, args.out, data_dir=args.data_dir, device=args.device)
    log.info("%s\nthe record and the model are in %s", summary.summarize_run(record), args.out)
    print(json.dumps({name: value for name, value in record["metrics"].items() if not isinstance(value, dict)}))
    if args.predictions:
        source = Path(args.data) if datasets.is_path(args.data) else runs.DatasetCache(args.data_dir).load(run)
        _write_predictions(_load_model(args.out, args), source, None, args.predictions)


def run_predict(args: Namespace) -> None:
    """Write a saved model's predictions as CSV."""
    _check_output_is_not_input(args.out, args.input)
    _write_predictions(_load_model(args.directory, args), args.input, args.domain, args.out)


def _check_output_is_not_input(output_path: Path | None, input_path: Path) -> None:
    if output_path and output_path.exists() and input_path.exists() and output_path.samefile(input_path):
        raise ValueError(f"the predictions would overwrite the input {input_path}")


def _load_model(directory: Path, args: Namespace) -> "Model":
    return Model(directory, devices.select_device(args.device), encoder=args.encoder)


def _write_predictions(model: "Model", source: "Path | Dataset", domain: str | None, output_path: Path | None) -> None:
    header, rows = model.predict(source, domain).build_table()
    if output_path is None:
        formats.write_csv(sys.stdout, header, rows)
        return
    with write_atomically(output_path) as path, path.open("w", encoding="utf-8", newline="") as file:
        formats.write_csv(file, header, rows)


def run_sweep(args: Namespace) -> None:
    """Do a budget's runs, or compare methods on the user's data, and write the report."""
    _check_sweep_options(args)
    report.check_report_directory(args.out)
    if args.budget:
        cache = runs.DatasetCache(args.data or args.data_dir)
        budget = budgets.get_budget(args.budget, has_gpu=_will_use_gpu(args))
        planned = experiments.filter_methods(
            tables.plan_tables(budget, args.only, args.seeds, args.draws), args.methods
        )
        planned = experiments.apply_settings(planned, _get_settings(args), downloads.PlaceholderCache(cache))
        keep_models = args.keep_models or budget.keep_models
    else:
        cache = runs.DatasetCache(args.data_dir)
        planning_cache = downloads.PlaceholderCache(cache) if args.estimate_only else cache
        base = runs.Run("", args.data, **_get_run_options(args))
        planned = experiments.comparison(base, planning_cache, args.seeds or 3, args.draws or 1, args.methods)
        planned = experiments.apply_settings(planned, _get_settings(args), planning_cache)
        keep_models = True
    failures = sweep(
        planned,
        args.out,
        data_dir=cache,
        device=args.device,
        workers=args.workers,
        slurm=args.slurm,
        slurm_time=args.slurm_time,
        keep_models=keep_models,
        download=bool(args.budget),
        estimate_only=args.estimate_only,
    )
    if not args.estimate_only:
        print(report.write_report(args.out, args.only, args.budget))
    if failures:
        first = failures[0]
        raise ValueError(f"{len(failures)} runs failed; the first, {first['config']['method']}: {first['reason']}")


def _check_sweep_options(args: Namespace) -> None:
    if not args.budget and (not args.data or args.only):
        raise ValueError("sweep needs a budget (quick, standard or paper), or --data without --only")
    if args.budget and (options := _get_run_options(args)):
        raise ValueError(f"the {args.budget} budget fixes {', '.join(options)}: leave the budget out to choose them")


def _will_use_gpu(args: Namespace) -> bool:
    if args.slurm:
        return args.device != "cpu" and slurm.query_partition(args.slurm).has_gpu
    return devices.select_device(args.device).type != "cpu"


def run_report(args: Namespace) -> None:
    """Write the report of a directory of records, after packing them if that was requested."""
    directory = args.directory or args.out
    if args.pack:
        report.pack_records(directory, args.pack)
    print(report.write_report(args.pack or directory, args.only))


def run_download(args: Namespace) -> None:
    """Download the named data sets, or all that the papers' tables need."""
    fallbacks = {source.fallback for source in sources.DOWNLOADED.values()}
    names = args.names or [name for name in sources.DOWNLOADED if name not in fallbacks]
    if failed := downloads.download_datasets(names, args.data):
        raise ValueError(f"could not download {', '.join(failed)}")


def run_build(args: Namespace) -> None:
    """Build and check every kernel for every device, or only compile the CUDA sources."""
    if args.compile_only:
        print(*build.compile_only(args.compile_only), sep="\n")
        return
    for module in ("refimpl.fond", "refimpl.tsda"):
        importlib.import_module(module)  # registers its ops
    build.clear_failed_builds()
    has_error = False
    for device in ["cpu", *devices.list_gpus()]:
        for name in build.SOURCES:
            error = ops.get_kernel_load_error(name, torch.device(device))
            print(f"{name} on {device}: {error or 'ready'}")
            has_error = has_error or bool(error)
    if has_error:
        raise ValueError("not every kernel could be built; backend='auto' uses plain PyTorch in its place")


COMMANDS = {
    "train": run_train,
    "predict": run_predict,
    "sweep": run_sweep,
    "report": run_report,
    "download": run_download,
    "build": run_build,
}
