"""Assigning images to domains and classes: in `<domain>/<class>/<image>` directories, and in CUB-200-2011."""

import functools
import logging
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple, NoReturn

from ...common import papers
from ...common.names import format_names

log = logging.getLogger(__name__)

IMAGE_SUFFIXES = frozenset(
    {".jpg", ".jpeg", ".jfif", ".png", ".webp", ".bmp", ".gif", ".tif", ".tiff", ".ppm", ".pgm", ".avif", ".jp2"}
)
# Pillow cannot decode these. They are reported as unreadable unless a converted copy lies beside them.
UNSUPPORTED_SUFFIXES = frozenset({".heic", ".heif", ".jxl", ".cr3", ".raf", ".rw2", ".orf", ".dcm", ".svg", ".exr"})
METADATA_SUFFIXES = (".txt", ".md", ".csv", ".tsv", ".json", ".xml", ".yaml", ".yml", ".db", ".ini")
IGNORED_DIRECTORIES = frozenset({"__MACOSX", "@eaDir", "lost+found", "$RECYCLE.BIN", "System Volume Information"})
_WRAPPER_PATTERN = re.compile(
    r"images|train(ing)?|test(ing)?|(cross)?val|valid(ation)?|eval|dev|unlabell?ed", re.IGNORECASE
)
_EXPECTED_LAYOUT = "expected <root>/<domain>/<class>/<image>"
_CUB_BLACK_UPPERPARTS_ATTRIBUTE = "36"

PathParts = tuple[str, ...]


class ImageEntry(NamedTuple):
    """An image's domain, its class or None, and its path relative to the root."""

    domain: str
    label: str | None
    path: str


def _is_wrapper(name: str) -> bool:
    """Return whether `name` is that of a split or a container, such as "train" or "images"."""
    return _WRAPPER_PATTERN.fullmatch(name) is not None


def find_images(root: Path) -> tuple[list[PathParts], dict[PathParts, list[str]]]:
    """Return the sorted image paths below `root`, and the files of each leaf directory that holds no image."""

    def raise_unreadable(error: OSError) -> NoReturn:
        raise ValueError(f"cannot read the directory {error.filename}: {error.strerror}") from None

    images: list[PathParts] = []
    imageless_directories = {}
    skipped_count = 0
    for path, subdirectories, files in os.walk(root, onerror=raise_unreadable, followlinks=True):
        directory = Path(path)
        if directory != root and directory.is_symlink() and directory.resolve() in map(Path.resolve, directory.parents):
            raise ValueError(f"{directory} is a link to a directory that contains it")
        entry_count = len(subdirectories) + len(files)
        subdirectories[:] = [name for name in subdirectories if name[0] != "." and name not in IGNORED_DIRECTORIES]
        visible_files = [name for name in files if name[0] != "."]
        image_files = _select_image_files(visible_files)
        if dead_links := [name for name in set(visible_files) - image_files if not os.path.exists(directory / name)]:
            link = directory / min(dead_links)
            raise ValueError(f"{link} is a dead link or cannot be read, and may be a domain or a class")
        skipped_count += entry_count - len(subdirectories) - len(image_files)
        parts = directory.relative_to(root).parts
        images += [(*parts, name) for name in image_files]
        if not image_files and not subdirectories:
            imageless_directories[parts] = sorted(visible_files)
    if skipped_count:
        log.info("skipped %d hidden or non-image entries in %s", skipped_count, root)
    return sorted(images), imageless_directories


def _select_image_files(names: list[str]) -> set[str]:
    """Return the names of the images, including those of an unsupported format that have no converted copy."""
    split_names = {name: os.path.splitext(name.lower()) for name in names}
    supported_stems = {stem for stem, suffix in split_names.values() if suffix in IMAGE_SUFFIXES}
    return {
        name
        for name, (stem, suffix) in split_names.items()
        if suffix in IMAGE_SUFFIXES or (suffix in UNSUPPORTED_SUFFIXES and stem not in supported_stems)
    }


def scan_directory(root: Path) -> list[ImageEntry]:
    """Return the domain and class of each image below `root`. An image in no class directory has no label."""
    if not root.is_dir():
        raise ValueError(f"{root} is not a directory: {_EXPECTED_LAYOUT}")
    images, imageless_directories = find_images(root)
    directories = {parts[:-1] for parts in images}
    domain_level = _find_domain_level(directories)
    if stray_images := [parts for parts in images if len(parts) <= domain_level + 1]:
        if any(_is_wrapper(name) and name != "images" for parts in stray_images for name in parts[:-1]):
            raise ValueError(f"{'/'.join(stray_images[-1])} in {root} is in no domain's directory: {_EXPECTED_LAYOUT}")
        listed = format_names(map("/".join, stray_images), 5)
        log.warning("skipped images that are in no domain's directory: %s", listed)
    # One VLCS package repeats the images of `train` and `crossval` in `full`.
    duplicates = {
        (*parts[: domain_level + 1], "full") for parts in directories if parts[domain_level + 1 : -1] == ("crossval",)
    }
    directories = {parts for parts in directories if len(parts) > domain_level and parts[:-1] not in duplicates}
    labels = _assign_labels(directories, domain_level, root)
    entries = [
        ImageEntry(parts[domain_level], labels[parts[:-1]], "/".join(parts)) for parts in images if parts[:-1] in labels
    ]
    if not any(labels.values()):
        contents = f"images such as {'/'.join(images[0])}" if images else "no image"
        raise ValueError(f"{root} holds {contents}: {_EXPECTED_LAYOUT}")
    _check_imageless_directories(imageless_directories, labels, domain_level, root)
    return entries


def _check_imageless_directories(
    directories: dict[PathParts, list[str]], labels: dict[PathParts, str | None], domain_level: int, root: Path
) -> None:
    """Raise if one of `directories`, which hold no image, may be a domain or a class that would be lost."""
    prefixes = {parts[:domain_level] for parts in labels}
    domains = {parts[domain_level] for parts in labels}
    classes = set(labels.values())
    for parts, files in sorted(directories.items()):
        if len(parts) <= domain_level or parts[:domain_level] not in prefixes:
            continue
        domain = parts[domain_level]
        if domain not in domains and (not files or parts[-1] in classes):
            raise ValueError(f"domain {domain!r} in {root} has no image that can be read: {_EXPECTED_LAYOUT}")
        if domain in domains and not all(name.lower().endswith(METADATA_SUFFIXES) for name in files):
            raise ValueError(f"{root.joinpath(*parts)} holds {format_names(files, 3)} and no image that can be read")
        if files:
            log.warning("skipped %s, which holds no image", "/".join(parts))


def _find_domain_level(directories: set[PathParts]) -> int:
    """Return the number of levels above the domains, such as an archive's own directory, or `train` and `valid`."""
    level = 0
    while any(sum(not _is_wrapper(name) for name in parts[level + 1 :]) > 1 for parts in directories):
        names = {parts[level] for parts in directories if len(parts) > level}
        if len(names) > 1 and not all(map(_is_wrapper, names)):
            break
        level += 1
    return level


def _find_class_levels(directories: set[PathParts], domain_level: int, root: Path) -> dict[tuple[str, int], int]:
    """Return the level of the class names for each domain and path length."""
    class_levels: dict[tuple[str, int], int] = {}
    is_wrapped: dict[str, bool] = {}  # whether a wrapper lies between the domain and its classes
    for parts in sorted(directories):
        domain = parts[domain_level]
        for level in range(domain_level + 1, len(parts)):
            if _is_wrapper(parts[level]):
                continue
            has_wrapper = level > domain_level + 1
            is_same_level = class_levels.setdefault((domain, len(parts)), level) == level
            if not is_same_level or is_wrapped.setdefault(domain, has_wrapper) != has_wrapper:
                path = "/".join(parts)
                raise ValueError(f"{root} is nested too deeply or unevenly, as in {path}: {_EXPECTED_LAYOUT}")
    return class_levels


def _assign_labels(directories: set[PathParts], domain_level: int, root: Path) -> dict[PathParts, str | None]:
    """Return the class of each directory of images. A wrapper's name is a class on a level that has other classes."""
    class_levels = _find_class_levels(directories, domain_level, root)
    labels = {}
    for parts in directories:
        if level := class_levels.get((parts[domain_level], len(parts))):
            labels[parts] = parts[level]
    classes = set(labels.values())
    levels_by_length = sorted({(length, level) for (_, length), level in class_levels.items()})
    has_splits = any(set(parts[domain_level + 1 :]) - {label, "images"} for parts, label in labels.items())
    for parts in sorted(directories - labels.keys()):  # Below their domain, these have only wrappers' names.
        candidates = [parts[level] for length, level in levels_by_length if length == len(parts)]
        names = set(parts[domain_level + 1 :]) - {"images"}
        if known_classes := [name for name in candidates if name in classes]:
            labels[parts] = known_classes[0]
        elif names and (not has_splits or names & classes):
            raise ValueError(f"cannot tell whether {root.joinpath(*parts)} is a class: rename it or move its files")
    return {parts: None if re.fullmatch("(?i)unlabell?ed", parts[-1]) else labels.get(parts) for parts in directories}


def infer_domains(root: Path, paths: Sequence[Path], known_domains: Sequence[str]) -> list[str | None]:
    """Return which of `known_domains` each of the image `paths` lies in, or None.

    As in training, a domain's directory is the parent of the class's, or else holds images without a label.
    `root` is the directory of the whole data set, of a domain or of a class, or it is one image.
    """
    domain_by_name = {_get_domain_key(name): name for name in known_domains} | {name: name for name in known_domains}
    root = Path(os.path.abspath(root))

    def match_domain(directory: Path) -> str | None:
        return domain_by_name.get(directory.name) or domain_by_name.get(_get_domain_key(directory.name))

    @functools.cache
    def get_ancestors(directory: Path) -> tuple[Path, ...]:
        """Return `directory` and its parents, innermost first, without the wrappers."""
        return tuple(
            path for path in (directory, *directory.parents) if match_domain(path) or not _is_wrapper(path.name)
        )

    chains = [get_ancestors(Path(os.path.abspath(path.parent))) for path in paths]
    # A root with <domain>/<class> below it is not a domain, whatever its name.
    is_dataset_root = any(root in chain[1].parents and match_domain(chain[1]) for chain in chains if len(chain) > 1)

    @functools.cache
    def find_domain(directory: Path, *ancestors: Path) -> str | None:
        if is_dataset_root:
            ancestors = tuple(path for path in ancestors if root in path.parents)
        parent = ancestors[0] if ancestors else Path(root.anchor)
        is_numbered = directory.name.isdigit()
        is_parent_inside_root = root in parent.parents
        if match_domain(directory) and not is_numbered and not is_parent_inside_root:
            siblings = (parent.parent / name for name in known_domains if name != parent.name)
            if not any(path.is_dir() for path in siblings):
                return match_domain(directory)  # The parent has at most a domain's name, as in ~/photo/sketch.
        if match_domain(parent) or (is_numbered and (is_parent_inside_root or parent.name.isdigit())):
            return match_domain(parent)
        candidates = [directory, *(path for path in ancestors if path.is_relative_to(root))]
        return next(filter(None, map(match_domain, candidates)), None)

    return [find_domain(*chain) for chain in chains]


def _get_domain_key(domain: str) -> str:
    """Return a key that is equal for the spellings of a benchmark's domain in its various packages."""
    key = re.sub(r"[\W_]", "", domain.lower())
    return papers.DOMAIN_ALIASES.get(key, key) if key.strip("0123456789") else domain


def identify_benchmark(entries: Sequence[ImageEntry]) -> tuple[str | None, list[ImageEntry]]:
    """Return the benchmark with the domains and class count of `entries`, or None, and the entries with its names."""
    keys = {domain: _get_domain_key(domain) for domain in {entry.domain for entry in entries}}
    classes = {entry.label for entry in entries}
    for name, benchmark in papers.IMAGES.items():
        official_names = {_get_domain_key(domain): domain for domain in benchmark.domains}
        has_same_classes = len(classes) == benchmark.class_count and None not in classes
        if has_same_classes and sorted(keys.values()) == sorted(official_names):
            return name, [entry._replace(domain=official_names[keys[entry.domain]]) for entry in entries]
    return None, list(entries)


def list_cub_entries(root: Path) -> list[ImageEntry]:
    """Return CUB-DT within CUB-200-2011: a species is a domain, and the label is whether the upperparts are black."""

    def read_rows(name: str) -> Iterator[list[str]]:
        return (line.split() for line in (root / name).read_text().splitlines() if line.strip())

    attribute_rows = read_rows("attributes/image_attribute_labels.txt")
    labels = {row[0]: row[2] for row in attribute_rows if row[1] == _CUB_BLACK_UPPERPARTS_ATTRIBUTE}
    species = {row[0]: papers.CUB_SPECIES.get(int(row[1])) for row in read_rows("image_class_labels.txt")}
    entries = [
        ImageEntry(name, labels[image_id], f"images/{path}")
        for image_id, path in read_rows("images.txt")
        if (name := species[image_id])
    ]
    if missing_species := set(papers.CUB_SPECIES.values()) - {entry.domain for entry in entries}:
        raise ValueError(f"{root} lists no image of {format_names(sorted(missing_species))}")
    return entries
