"""From a Newick tree to the distances between its leaves, and from those to an embedding of the domains."""

import itertools
import logging
import math
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Self

import torch
from torch import Tensor

from .common.files import read_text
from .common.names import MAX_NAME_COUNT, format_names, match_names

if TYPE_CHECKING:  # Elsewhere dendropy is imported on use, so that the losses need only torch on Python 3.12.
    from dendropy import Node

log = logging.getLogger(__name__)

MAX_DEPTH = 500
MAX_NODE_COUNT = 100_000
MAX_FILE_BYTES = 8 << 20
MAX_LANDMARK_COUNT = 256
_NEXUS_TREE_COMMAND = re.compile(r"(?<=;)\s*(?P<keyword>U?TREE)\b[^=;]*=(?P<newick>[^;]*)", re.IGNORECASE)
_NEXUS_TAXON_LIST = re.compile(r";\s*(TAXLABELS|TRANSLATE|MATRIX)\b", re.IGNORECASE)


class Taxonomy:
    """A rooted tree whose leaves are domains. Build one with `from_newick`, `read`, `from_paths` or `flat`.

    Attributes:
        leaves: The names of the leaves, in the order of the text.
        newick: The tree as Newick text.
    """

    def __init__(self, root: "Node", newick: str) -> None:
        self._root = root
        self.newick = newick
        self.leaves: list[str] = [node.label for node in root.leaf_iter()]
        if len(self.leaves) < 2:
            raise ValueError(f"a taxonomy needs two leaves or more, and this has {len(self.leaves)}")
        for number, name in enumerate(self.leaves, 1):
            if not name:
                raise ValueError(f"leaf {number} of the taxonomy has no name")
        if repeated := [name for name, count in Counter(self.leaves).items() if count > 1]:
            raise ValueError(f"the taxonomy repeats the leaf {format_names(repeated)}")

    @classmethod
    def from_newick(cls, text: str) -> Self:
        """Parse `text`, which holds one tree as Newick or NEXUS."""
        import dendropy

        text = re.sub(r"\r\n?", "\n", text.removeprefix("\ufeff"))
        if len(text) > MAX_FILE_BYTES:
            raise ValueError(f"the taxonomy is larger than the limit of {MAX_FILE_BYTES >> 20} MiB")
        if text.lstrip().startswith("<"):
            raise ValueError("the taxonomy is XML, such as phyloXML or NeXML; expected Newick or NEXUS")
        if text.lstrip()[:6].upper() == "#NEXUS":
            text = _convert_nexus(text)
        text = _validate_newick(text)
        try:
            tree = dendropy.Tree.get(
                data=text, schema="newick", suppress_leaf_node_taxa=True, preserve_underscores=True
            )
        except dendropy.utility.error.DataParseError as error:
            message = f"bad Newick on line {error.line_num}, column {error.col_num}: {error.message}"
            if "reading label" in error.message:
                message += "; a name with spaces or punctuation needs 'single quotes'"
            raise ValueError(message) from None
        return cls(tree.seed_node, text)

    @classmethod
    def read(cls, path: str | Path) -> Self:
        """Read the Newick or NEXUS file `path`."""
        text = read_text(Path(path), MAX_FILE_BYTES)
        try:
            return cls.from_newick(text)
        except ValueError as error:
            raise ValueError(f"{path}: {error}") from None

    @classmethod
    def from_paths(cls, paths: Iterable[Sequence[str]]) -> Self:
        """Build the tree of `paths` such as ("Europe", "France"), whose nodes are "Europe" and "Europe/France"."""
        root: dict[str, dict] = {}
        for path in paths:
            children = root
            for name in itertools.accumulate(path, "{}/{}".format):
                children = children.setdefault("'" + name.replace("'", "''") + "'", {})

        def format_subtree(children: dict[str, dict]) -> str:
            if not children:
                return ""
            return "(" + ",".join(format_subtree(child) + name for name, child in children.items()) + ")"

        return cls.from_newick(format_subtree(root) + ";")

    @classmethod
    def flat(cls, names: Sequence[str]) -> Self:
        """Build the uninformative tree, in which each of `names` is a child of the root."""
        return cls.from_paths([name] for name in names)

    def get_groups(self, names: Sequence[str]) -> dict[str, list[int]]:
        """Return, for each inner node with a unique name, the indices of those leaf `names` that lie under it."""
        indices = {self.leaves[leaf]: index for index, leaf in enumerate(match_names(names, self.leaves, "leaf"))}
        inner_nodes = list(self._root.preorder_iter(lambda node: node.is_internal()))
        label_counts = Counter(node.label for node in inner_nodes)  # Support values repeat.
        groups = {}
        for node in inner_nodes:
            if node.label and label_counts[node.label] == 1:
                groups[node.label] = [indices[leaf.label] for leaf in node.leaf_iter() if leaf.label in indices]
        return {name: members for name, members in groups.items() if members}

    def distances(self, names: Sequence[str] | None = None, *, lengths: bool = False) -> Tensor:
        """Return the float32 matrix [len(names), len(names)] of path lengths between leaves.

        Args:
            names: The leaves, in the order of the matrix. By default, all of `leaves`.
            lengths: Whether to sum the branch lengths, instead of counting the edges.
        """
        leaves = range(len(self.leaves)) if names is None else match_names(names, self.leaves, "leaf")
        leaf_depths, fork_depths = self._compute_depths(lengths)
        columns = torch.tensor(leaves, dtype=torch.int64)
        matrix = torch.empty(len(leaves), len(leaves))
        ancestor_depths = torch.empty_like(leaf_depths)
        for row, leaf in enumerate(leaves):
            # The lowest common ancestor of two leaves is the shallowest fork between them.
            ancestor_depths[:leaf] = fork_depths[:leaf].flip(0).cummin(0).values.flip(0)
            ancestor_depths[leaf] = leaf_depths[leaf]
            ancestor_depths[leaf + 1 :] = fork_depths[leaf:].cummin(0).values
            matrix[row] = (leaf_depths[leaf] + leaf_depths - 2 * ancestor_depths)[columns]
        return matrix

    def compute_domain_distances(self, domains: Sequence[str]) -> Tensor:
        """Return `distances(domains)` for a data set, and log a warning for unused leaves or an uninformative tree."""
        match_counts = Counter(match_names(domains, self.leaves, "leaf"))
        if repeated := [self.leaves[leaf] for leaf, count in match_counts.items() if count > 1]:
            raise ValueError(f"more than one domain matches the leaf {format_names(repeated)}")
        if unused := [name for leaf, name in enumerate(self.leaves) if leaf not in match_counts]:
            log.warning("leaving out the leaves that have no data: %s", format_names(unused))
        matrix = self.distances(domains)
        if not ((matrix > 0) & (matrix < matrix.max())).any():
            log.warning("warning: all domains are equally far apart, so the taxonomy carries no information")
        return matrix

    def compute_branch_coordinates(self) -> Iterator[tuple[list[float], list[float]]]:
        """Yield the x and y coordinates of each branch of a dendrogram that has leaf k at (k, 0)."""
        positions = {leaf: (float(index), 0.0) for index, leaf in enumerate(self._root.leaf_iter())}
        for node in self._root.postorder_iter(lambda node: node.is_internal()):
            children = [positions[child] for child in node.child_nodes()]
            center = (children[0][0] + children[-1][0]) / 2
            height = max(y for _, y in children) + 1
            positions[node] = (center, height)
            for x, y in children:
                yield [x, x, center], [y, height, height]

    def _compute_depths(self, lengths: bool) -> tuple[Tensor, Tensor]:
        """Return the depth of each leaf, and that of its lowest common ancestor with the next leaf."""
        depths = {self._root: 0.0}
        leaf_depths, fork_depths = [], []
        follows_leaf = False
        for node in itertools.islice(self._root.preorder_iter(), 1, None):
            length = node.edge.length if lengths else 1
            if length is None or not 0 <= length < math.inf:
                name = repr(node.label) if node.label else f"the node above {next(node.leaf_iter()).label!r}"
                actual = "missing" if length is None else length
                raise ValueError(f"the branch length of {name} is {actual}: expected 0 or more")
            depths[node] = depths[node.parent_node] + length
            if follows_leaf:
                fork_depths.append(depths[node.parent_node])
            follows_leaf = node.is_leaf()
            if node.is_leaf():
                leaf_depths.append(depths[node])
        return torch.tensor(leaf_depths, dtype=torch.float64), torch.tensor(fork_depths, dtype=torch.float64)


def _mask_quotes_and_comments(text: str) -> str:
    """Replace quoted names and comments with spaces, which keeps all offsets."""
    return re.sub(r"'[^']*'|\[[^\][]*\]", lambda match: " " * len(match[0]), text)


def _validate_newick(text: str) -> str:
    """Raise for what the parser would ignore or be slow on. Return `text` with a final semicolon."""
    masked = _mask_quotes_and_comments(text)
    if not masked.strip():
        raise ValueError("bad Newick on line 1, column 1: there is no tree")
    if second_tree := re.search(r";\s*([^\s;])", masked):
        lines = text[: second_tree.start(1)].split("\n")
        location = f"line {len(lines)}, column {len(lines[-1]) + 1}"
        raise ValueError(f"bad Newick on {location}: a second tree follows the first")
    leaf_count = masked.count(",") + 1
    node_count = leaf_count + masked.count("(")
    for unit, count, limit in [("leaves", leaf_count, MAX_NAME_COUNT), ("nodes", node_count, MAX_NODE_COUNT)]:
        if count > limit:
            raise ValueError(f"the taxonomy has {count} {unit}, and the limit is {limit}")
    depth = max(itertools.accumulate(1 if bracket == "(" else -1 for bracket in re.findall("[()]", masked)), default=0)
    if depth > MAX_DEPTH:
        raise ValueError(f"the taxonomy has a depth of {depth}, and the limit is {MAX_DEPTH}")
    return text if ";" in masked else text.rstrip() + ";"


def _convert_nexus(text: str) -> str:
    """Return the one tree of a NEXUS file as Newick, with the full names of its leaves."""
    import dendropy

    masked = _mask_quotes_and_comments(text)
    if masked.count(",") > 2 * MAX_NAME_COUNT:  # A leaf is listed in the tree and in TRANSLATE.
        raise ValueError(f"the NEXUS file is past the limit of one tree of {MAX_NAME_COUNT} leaves")
    commands = list(_NEXUS_TREE_COMMAND.finditer(masked))
    if len(commands) != 1:
        raise ValueError(f"the NEXUS file holds {len(commands)} trees, and one is expected")
    if not _NEXUS_TAXON_LIST.search(masked):  # The leaves are names, where dendropy would take numbers as indices.
        return text[slice(*commands[0].span("newick"))]
    start, stop = commands[0].span("keyword")
    text = f"{text[:start]}TREE{text[stop:]}\n;END;"  # dendropy skips UTREE, and hangs in a block that is cut short.
    try:
        tree = dendropy.Tree.get(
            data=text,
            schema="nexus",
            taxon_namespace=dendropy.TaxonNamespace(is_case_sensitive=True),
            preserve_underscores=True,
            case_sensitive_taxon_labels=True,
        )
    except (dendropy.utility.error.DataParseError, RecursionError, ValueError) as error:
        raise ValueError(f"bad NEXUS: {error}") from None
    return tree.as_string("newick", preserve_spaces=True, suppress_rooting=True)


def embed(distances: Tensor) -> Tensor:
    """Return TSDA's domain embedding g: vectors whose inner products are exp(1 - distance / 2).

    This is exact for up to `MAX_LANDMARK_COUNT` leaves of a tree. More use the Nyström approximation.

    Args:
        distances: [domains, domains] edge counts.

    Returns:
        float32 [domains, min(domains, MAX_LANDMARK_COUNT)].
    """
    landmarks = torch.linspace(0, len(distances) - 1, min(len(distances), MAX_LANDMARK_COUNT)).round().long()
    kernel = torch.exp(1 - distances[:, landmarks].double() / 2)
    eigenvalues, eigenvectors = torch.linalg.eigh(kernel[landmarks])
    return (kernel @ eigenvectors * torch.where(eigenvalues > 1e-6, eigenvalues.rsqrt(), 0)).float()
