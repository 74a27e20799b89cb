"""The command line: its options and its error handling. `commands` is imported only after the arguments parse."""

__lazy_modules__ = ["refimpl", "refimpl.ops.build", "refimpl.training.trainer"]

import argparse
import logging
import os
import sys
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from . import commands
from .common.progress import wrap_text
from .ops.build import KernelUnavailableError
from .training.trainer import DivergenceError

log = logging.getLogger("refimpl")

# Written out because importing the catalog takes seconds. A test compares these texts with it.
METHOD_HELP = """baselines: linear boosting extra-trees; to generalize: erm coral mldg arm selfreg cad transfer fond
fond-f fond-fb fond-fba fond+; to adapt: linear-by-domain source-only dann cdann adda mdd grda tsda tsda-released
tsda+"""
TABLE_HELP = """the papers': fond1 fond2 tsda1 tsda2 tsda3; others: real tsda-ablation tsda-dann fond-protocol frozen
fond-ablation fond-224 fond-full"""
DATA_HELP = """a table; a directory <domain>/<class>/<image>; an .npz; activity, seasons or vowels (shipped); shapes,
dt14 or dt40 (generated); pacs, vlcs, officehome, dt14-authors, dt40-authors, imagenet-dt, cub-dt or cub-dt-images
(downloaded)"""
DEVICE_HELP = "cpu, cuda, cuda:N or mps; default: an NVIDIA GPU if there is one"
LIST_OPTION: dict[str, Any] = {"nargs": "+", "action": "extend", "default": []}


def _parse_positive_integer(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected an integer of 1 or more, got {text!r}")
    return int(text)


def _parse_setting(text: str) -> tuple[str, str]:
    name, separator, value = text.partition("=")
    if not separator:
        raise argparse.ArgumentTypeError(f"expected KEY=VALUE, got {text!r}")
    return name, value


COUNT_OPTION: dict[str, Any] = {"type": _parse_positive_integer, "metavar": "N"}


def _add_run_options(parser: argparse.ArgumentParser) -> None:
    """Add the options that `train` and `sweep` share."""
    add = parser.add_argument_group("data").add_argument
    add("--task", choices=["classification", "regression"], help="default: classification")
    add("--target", dest="targets", **LIST_OPTION, metavar="DOMAIN", help="default: the domains without labels")
    add("--taxonomy", metavar="TREE.nwk", help="a Newick tree whose leaves are the domains, or the word flat")
    add("--split", choices=["low", "high"], help="FOND's class split, on a benchmark")
    add("--data-dir", type=Path, default=Path("data"), metavar="DIR", help="holds downloaded sets; default: data")

    add = parser.add_argument_group("tables").add_argument
    add("--label-column", metavar="NAME", help="default: label")
    add(
        "--domain-columns",
        **LIST_OPTION,
        metavar="NAME",
        help="default: domain; several give a taxonomy, outermost first",
    )
    add("--ignore-columns", **LIST_OPTION, metavar="NAME", help="columns that are not features")
    add("--keep-labels", **LIST_OPTION, metavar="WORD", help="labels such as NA that are classes, not missing")

    add = parser.add_argument_group("images").add_argument
    add("--backbone", metavar="NAME", help="a timm name or a weights file; default: resnet18.tv_in1k")
    add("--freeze", action="store_true", help="train on the backbone's cached features")
    add("--image-size", **COUNT_OPTION, help="default: 224, and 32 for shapes")
    add("--skip-unreadable", action="store_true", help="leave out images that cannot be decoded")

    add = parser.add_argument_group("training").add_argument
    add("--encoder", metavar="MODULE:FACTORY", help="a function that returns your nn.Module, [N, ...] to [N, width]")
    add("--steps", **COUNT_OPTION, help="optimizer steps")
    add("--set", **LIST_OPTION, type=_parse_setting, metavar="KEY=VALUE", help="a method's settings, such as lr=1e-4")
    add("--device", help=DEVICE_HELP)


def _add_train_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--method", required=True, metavar="NAME", help=METHOD_HELP)
    add("--data", required=True, metavar="NAME_OR_PATH", help=DATA_HELP)
    add("--out", required=True, type=Path, metavar="DIR", help="an unfinished run there is resumed")
    add("--seed", type=int, default=0, metavar="N", help="default: 0")
    add("--predictions", type=Path, metavar="FILE.csv", help="also predict every row of the data, as predict would")
    _add_run_options(parser)


def _add_predict_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("directory", type=Path, metavar="DIR", help="a run's directory")
    add("input", type=Path, metavar="INPUT", help="an image, a directory of images, a table or an .npz")
    add("--out", type=Path, metavar="FILE.csv", help="default: standard output")
    add("--domain", help="the domain of every input, for an adaptation model")
    add("--encoder", metavar="MODULE:FACTORY", help="required for a model that was trained with one")
    add("--device", help=DEVICE_HELP)


def _add_sweep_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("budget", nargs="?", choices=["quick", "standard", "paper"], help="leave it out to use your own --data")
    add("--data", metavar="NAME_OR_PATH", help="as for train; with a budget, the directory of the downloaded sets")
    add("--out", type=Path, default=Path("out"), metavar="DIR", help="default: out; finished runs are kept")
    add("--only", **LIST_OPTION, metavar="TABLE", help=TABLE_HELP)
    add("--methods", **LIST_OPTION, metavar="NAME", help="default: all")
    add("--seeds", **COUNT_OPTION, help="default: the budget's, or 3")
    add("--draws", **COUNT_OPTION, help="configurations to search; default: the budget's, or 1")
    add("--workers", **COUNT_OPTION, help="concurrent runs; default: one a core, as far as GPU memory allows")
    add("--slurm", metavar="PARTITION", help="submit the runs to Slurm")
    add("--slurm-time", metavar="TIME", help="each Slurm job's limit, as minutes or D-HH:MM:SS; default: estimated")
    add("--keep-models", action="store_true", help="also under the standard and paper budgets")
    add("--estimate-only", action="store_true", help="print the runs, the download size and the time, and stop")
    _add_run_options(parser)


def _add_report_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("directory", nargs="?", type=Path, metavar="DIR", help="the same as --out")
    add("--out", type=Path, default=Path("results"), metavar="DIR", help="holds the records; default: results")
    add("--pack", type=Path, metavar="DIR", help="copy the records there, one small file a study, and report there")
    add("--only", **LIST_OPTION, metavar="TABLE", help=TABLE_HELP)


def _add_download_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("names", nargs="*", metavar="NAME", help="default: all that the papers' tables need")
    add("--data", "--data-dir", type=Path, default=Path("data"), metavar="DIR", help="default: data")


def _add_build_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--compile-only", **LIST_OPTION, metavar="ARCH", help="compile the CUDA sources without a GPU, as for sm_90"
    )


def build_parser() -> argparse.ArgumentParser:
    """Return the parser of `python -m refimpl`. It stores the command's name in `command`."""
    parser = argparse.ArgumentParser("python -m refimpl", description="Train, compare and use FOND and TSDA.")
    subparsers = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, add_options, summary in [
        ("train", _add_train_options, "train one method; write result.json and model.pt"),
        ("predict", _add_predict_options, "predict new inputs with a saved model, as CSV"),
        ("sweep", _add_sweep_options, "run the papers' experiments, or every method on your data, and report"),
        ("report", _add_report_options, "turn records into tables, figures and index.html"),
        ("download", _add_download_options, "download the papers' data sets"),
        ("build", _add_build_options, "compile and check the kernels now, instead of on first use"),
    ]:
        add_options(subparsers.add_parser(name, help=summary, description=summary, allow_abbrev=False))
    return parser


class _ConsoleHandler(logging.StreamHandler):
    """Wraps each message, and prints it only once, because a sweep checks the same data for every run."""

    def __init__(self) -> None:
        super().__init__()
        self.printed_messages: set[str] = set()

    def format(self, record: logging.LogRecord) -> str:
        return wrap_text(super().format(record))

    def emit(self, record: logging.LogRecord) -> None:
        if record.getMessage() not in self.printed_messages:
            self.printed_messages.add(record.getMessage())
            super().emit(record)


def _log_warning(message: Warning | str, *_: object, **__: object) -> None:
    log.warning("warning: %s", message)


def _report_error(message: object) -> int:
    print(wrap_text(f"error: {message}"), file=sys.stderr)
    return 1


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command in `argv`, by default the process's arguments, and return the exit status."""
    args = build_parser().parse_args(argv)
    handler = _ConsoleHandler()
    previous_level = log.level
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = _log_warning
            commands.COMMANDS[args.command](args)
    except BrokenPipeError:  # as under `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except (ValueError, OSError) as error:
        return _report_error(error)
    except ModuleNotFoundError as error:
        return _report_error(f'{error}: run `pip install ".[report,download,slurm]"` in refimpl\'s directory')
    except KeyboardInterrupt:
        print("interrupted; the same command resumes", file=sys.stderr)
        return 130
    except (KernelUnavailableError, DivergenceError) as error:  # last, because naming these imports torch
        return _report_error(error)
    finally:
        log.removeHandler(handler)
        log.setLevel(previous_level)
    return 0


if __name__ == "__main__":
    sys.exit(main())
