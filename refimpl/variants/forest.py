"""Decision trees as plain tensors: fitted by scikit-learn, evaluated and exported by torch."""

__lazy_modules__ = ["sklearn.ensemble"]

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from sklearn.ensemble import (
    ExtraTreesClassifier,
    ExtraTreesRegressor,
    HistGradientBoostingClassifier,
    HistGradientBoostingRegressor,
)
from torch import Tensor, nn

from .linear import ABSENT_CLASS_LOGIT, to_numpy

TREES_PER_BLOCK = 32  # fitted and traversed together, which bounds the memory
MAX_LEAF_ENTRIES = 16  # a leaf keeps its most frequent classes only
MIN_LEAF_ROWS = 3
MAX_LEAF_COUNT = 4000  # per tree: with more rows, the leaves grow instead


class Tree(NamedTuple):
    """One fitted tree, with its root at index 0.

    Attributes:
        children: The left and right child of each node, [nodes, 2], or -1 at a leaf.
        feature: The column that each split tests, [nodes].
        threshold: A row goes right if its value exceeds this, [nodes].
        leaf_columns: The output columns that each leaf adds to, [leaves, entries], with leaves in node order.
        leaf_values: What it adds to them, [leaves, entries].
        depth: The number of splits on the longest path.
    """

    children: np.ndarray
    feature: np.ndarray
    threshold: np.ndarray
    leaf_columns: np.ndarray
    leaf_values: np.ndarray
    depth: int


class ResizableModule(nn.Module):
    """A module whose buffers take their shapes from the state dict that it loads."""

    def __init__(self) -> None:
        super().__init__()
        self.register_load_state_dict_pre_hook(_resize_buffers)


def _resize_buffers(module: nn.Module, state_dict: dict[str, Tensor], prefix: str, *_: Any) -> None:
    for name, buffer in list(module.named_buffers(recurse=False)):
        if prefix + name in state_dict:
            setattr(module, name, buffer.new_empty(state_dict[prefix + name].shape))


class Forest(ResizableModule):
    """A bias plus the sum of decision trees. It starts without trees.

    The roots come first. A node's right child follows its left child, and a leaf is its own left child with an
    infinite threshold, so that a traversal is a fixed number of gathers.

    Args:
        output_count: The number of output columns.
    """

    bias: Tensor  # [outputs]
    depths: Tensor  # [trees]
    feature: Tensor  # [nodes]
    threshold: Tensor  # [nodes]
    left_child: Tensor  # [nodes]
    leaf_index: Tensor  # [nodes], into the two tables below, which equal leaves share
    leaf_columns: Tensor  # [distinct leaves, entries]
    leaf_values: Tensor  # [distinct leaves, entries]

    def __init__(self, output_count: int) -> None:
        super().__init__()
        self.register_buffer("bias", torch.zeros(output_count))
        for name in ("depths", "feature", "left_child", "leaf_index", "leaf_columns"):
            self.register_buffer(name, torch.zeros(0, dtype=torch.int32))
        for name in ("threshold", "leaf_values"):
            self.register_buffer(name, torch.zeros(0))
        self.block_depths: list[int] = []  # Python integers, because torch.export unrolls the traversal
        self.register_load_state_dict_post_hook(_read_block_depths)

    def forward(self, x: Tensor) -> Tensor:
        """Map `x` [..., features] to outputs [..., output_count]."""
        rows = x.flatten(0, -2)
        outputs = self.bias.expand(rows.shape[0], -1)
        roots = torch.arange(len(self.depths), dtype=torch.int32, device=x.device)
        for block_index, depth in enumerate(self.block_depths):
            block_roots = roots[block_index * TREES_PER_BLOCK : (block_index + 1) * TREES_PER_BLOCK]
            leaves = self.leaf_index.index_select(0, self._find_leaves(rows, block_roots, depth))
            shape = (rows.shape[0], len(block_roots) * self.leaf_values.shape[1])
            columns = self.leaf_columns.index_select(0, leaves).view(shape)
            outputs = outputs.scatter_add(1, columns.long(), self.leaf_values.index_select(0, leaves).view(shape))
        return outputs.unflatten(0, x.shape[:-1])

    def _find_leaves(self, x: Tensor, roots: Tensor, depth: int) -> Tensor:
        """Return the node that each row of `x` reaches from each of `roots`, flattened to [rows * trees]."""
        row_starts = x.shape[1] * torch.arange(x.shape[0], dtype=torch.int32, device=x.device)
        row_starts = row_starts[:, None].repeat(1, len(roots)).flatten()
        cells = x.flatten()
        nodes = roots.repeat(x.shape[0])
        for _ in range(depth):
            values = cells.index_select(0, row_starts + self.feature.index_select(0, nodes))
            nodes = self.left_child.index_select(0, nodes) + (values > self.threshold.index_select(0, nodes))
        return nodes

    def set_trees(self, trees: Sequence[Tree], bias: Tensor) -> None:
        """Replace the contents by `trees` and `bias` [output_count]."""
        starts = np.cumsum([0, *(len(tree.children) for tree in trees[:-1])])
        is_leaf = np.concatenate([tree.children[:, 0] < 0 for tree in trees])
        children = np.concatenate([tree.children + start for tree, start in zip(trees, starts, strict=True)])
        order = np.concatenate([starts, children[~is_leaf].ravel()])
        new_index = np.empty_like(order)
        new_index[order] = np.arange(len(order))

        exact_threshold = np.where(is_leaf, np.inf, np.concatenate([tree.threshold for tree in trees]))
        threshold = exact_threshold.astype(np.float32)
        threshold = np.where(threshold > exact_threshold, np.nextafter(threshold, -np.inf), threshold)

        columns, values, distinct_index = _deduplicate_leaves(trees)
        leaf_index = np.zeros_like(order)
        leaf_index[is_leaf] = distinct_index
        arrays = {
            "depths": np.array([tree.depth for tree in trees]),
            "feature": np.where(is_leaf, 0, np.concatenate([tree.feature for tree in trees]))[order],
            "threshold": threshold[order],
            "left_child": np.where(is_leaf, new_index, new_index[children[:, 0]])[order],
            "leaf_index": leaf_index[order],
            "leaf_columns": columns,
            "leaf_values": values,
        }
        self.load_state_dict({"bias": bias} | {name: torch.from_numpy(array) for name, array in arrays.items()})


def _read_block_depths(forest: Forest, _: Any) -> None:
    forest.block_depths = [int(block.max()) for block in forest.depths.split(TREES_PER_BLOCK) if len(block)]


def _deduplicate_leaves(trees: Sequence[Tree]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the columns and values of the distinct leaves, and each leaf's index among them."""
    columns = np.concatenate([tree.leaf_columns for tree in trees])
    values = np.concatenate([tree.leaf_values for tree in trees])
    is_used = values.any(0)
    is_used[0] = True
    columns = np.where(values == 0, 0, columns)[:, is_used]
    values = values[:, is_used]
    table = np.ascontiguousarray(np.hstack([columns, values]), dtype=np.float32)
    keys = table.view(np.dtype((np.void, table.strides[0]))).ravel()  # far faster than np.unique(axis=0)
    _, first, inverse = np.unique(keys, return_index=True, return_inverse=True)
    return columns[first], values[first], inverse


def sample_seed() -> int:
    """Draw a seed for scikit-learn from torch's global generator, which the run seeds."""
    return int(torch.randint(2**31, ()))


def fit_extra_trees(
    forest: Forest,
    x: Tensor,
    y: Tensor,
    sample_weight: Tensor | None = None,
    *,
    tree_count: int,
    max_features: float,
) -> None:
    """Fill `forest` with extremely randomised trees (Geurts et al., 2006) that output probabilities or values.

    Args:
        forest: The forest to overwrite.
        x: Features, [rows, features].
        y: Class indices, or floating-point values, [rows].
        sample_weight: Weights, [rows].
        tree_count: The number of trees.
        max_features: The fraction of the features that each split tries.
    """
    estimator_class = ExtraTreesRegressor if y.is_floating_point() else ExtraTreesClassifier
    random_state = np.random.RandomState(sample_seed())  # shared by the blocks, which then equal one forest
    trees = []
    for start in range(0, tree_count, TREES_PER_BLOCK):
        model = estimator_class(
            min(TREES_PER_BLOCK, tree_count - start),
            min_samples_leaf=max(MIN_LEAF_ROWS, len(x) // MAX_LEAF_COUNT),
            max_features=max_features,
            random_state=random_state,
            n_jobs=torch.get_num_threads(),
        ).fit(x.cpu().numpy(), y.cpu().numpy(), to_numpy(sample_weight))
        output_columns = getattr(model, "classes_", np.zeros(1, dtype=int))
        trees += [_convert_extra_tree(tree.tree_, output_columns, tree_count) for tree in model.estimators_]
    forest.set_trees(trees, torch.zeros_like(forest.bias))


def _convert_extra_tree(tree: Any, output_columns: np.ndarray, tree_count: int) -> Tree:
    values = tree.value[tree.children_left < 0, 0]
    entries = torch.from_numpy(values).topk(min(MAX_LEAF_ENTRIES, values.shape[1]))
    leaf_values = entries.values.numpy()
    if values.shape[1] > MAX_LEAF_ENTRIES:
        leaf_values = leaf_values / leaf_values.sum(1, keepdims=True)
    return Tree(
        np.stack([tree.children_left, tree.children_right], 1),
        tree.feature.copy(),  # a view would keep the whole scikit-learn tree in memory
        tree.threshold.copy(),
        output_columns[entries.indices.numpy()],
        leaf_values / tree_count,
        tree.max_depth,
    )


def fit_gradient_boosting(
    forest: Forest, x: Tensor, y: Tensor, sample_weight: Tensor | None = None, *, round_count: int
) -> None:
    """Fill `forest` with histogram-based gradient-boosted trees that output logits or values.

    Args:
        forest: The forest to overwrite.
        x: Features, [rows, features].
        y: Class indices, or floating-point values, [rows].
        sample_weight: Weights, [rows].
        round_count: The maximum number of boosting rounds.
    """
    seed = sample_seed()
    bias = torch.zeros(len(forest.bias))
    if y.is_floating_point():
        model = HistGradientBoostingRegressor(max_iter=round_count, random_state=seed)
        output_columns = [0]
    else:
        classes, class_counts = y.cpu().unique(return_counts=True)
        early_stopping = "auto" if class_counts.min() > 1 else False  # its stratified split requires two rows a class
        model = HistGradientBoostingClassifier(max_iter=round_count, early_stopping=early_stopping, random_state=seed)
        output_columns = classes[-1:].tolist() if len(classes) <= 2 else classes.tolist()
        bias.fill_(ABSENT_CLASS_LOGIT)
        bias[classes] = 0
    model.fit(to_numpy(x), y.cpu().numpy(), to_numpy(sample_weight))
    # scikit-learn has no public access to these trees. The tests compare the predictions with its own.
    bias[output_columns] = torch.tensor(model._baseline_prediction[0]).float()
    trees = [
        _convert_boosted_tree(predictor.nodes, column)
        for predictors in model._predictors
        for predictor, column in zip(predictors, output_columns, strict=True)
    ]
    forest.set_trees(trees, bias)


def _convert_boosted_tree(nodes: np.ndarray, output_column: int) -> Tree:
    is_leaf = nodes["is_leaf"].astype(bool)
    children = np.stack([nodes["left"], nodes["right"]], 1).astype(np.int64)
    children[is_leaf] = -1
    leaf_values = nodes["value"][is_leaf, None]
    leaf_columns = np.full(leaf_values.shape, output_column)
    return Tree(children, nodes["feature_idx"], nodes["num_threshold"], leaf_columns, leaf_values, nodes["depth"].max())
