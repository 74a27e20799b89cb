"""The TSDA paper's figures, and the runs of a search."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np
from matplotlib.figure import Figure

from ...common.names import match_names
from ...common.schema import Record
from ...taxonomy import Taxonomy
from ..page import Picture
from ..published import get_published_mean
from ..results import Problem, get_metric_values
from .canvas import (
    PAPER_COLOR,
    PRIMARY_COLOR,
    create_panels,
    label_rows,
    read_encodings,
    render_folded_picture,
    render_picture,
    select_plotted_records,
    shorten_label,
)

MAX_LEAF_COUNT = 100  # in a drawing of a taxonomy


def generate_tsda_figures(problems: Sequence[Problem]) -> Iterator[Picture]:
    """Yield each figure that `problems`, which are of adaptation, suffice for."""
    if any(problem.is_searched for problem in problems):
        yield render_picture("tsda_search", "Every run of the search", _plot_search, problems)
    for number, problem in enumerate(problems, 1):
        records = select_plotted_records(problem)
        newicks = {record.get("newick") for record in problem.records}
        if not records or None in newicks:  # a single domain has no taxonomy
            continue
        taxonomy = Taxonomy.from_newick(problem.records[0]["newick"])
        if len(newicks) == 1 and len(taxonomy.leaves) <= MAX_LEAF_COUNT:
            title = f"TSDA, Figure 4: accuracy along the taxonomy of {problem.label}"
            record = next(iter(records.values()))
            yield render_folded_picture(f"tsda_tree{number}", title, _plot_taxonomy, taxonomy, problem, record)
        title = f"TSDA, Figures 5 and 6: encodings of {problem.label}, first seed"
        yield render_folded_picture(f"tsda_encodings{number}", title, _plot_encodings, records)


def _plot_search(problems: Sequence[Problem]) -> Figure:
    height = 1.2 + 0.22 * max(len(problem.methods) for problem in problems)
    figure, panels = create_panels(
        len(problems), 3 if len(problems) != 4 else 2, 4 if len(problems) == 3 else 5.5, height
    )
    handles = {}
    for axes, problem in zip(panels, problems, strict=True):
        for row, results in enumerate(problem.methods.values()):
            values = get_metric_values(results.runs, "target")
            handles["a run"] = axes.scatter(values, row + np.linspace(-0.25, 0.25, len(values)), 6, "0.6", linewidths=0)
            if score := results.compute_score("target"):
                handles["selected without labels"] = axes.errorbar(
                    score.mean, row, xerr=score.standard_error, fmt="o", color=PRIMARY_COLOR, markersize=4
                )
            if problem.is_paper_data and (published := get_published_mean(problem.benchmark, None, results.name)):
                handles["in the paper"] = axes.scatter(published, row, 50, PAPER_COLOR, marker="*", zorder=3)
        axes.set(title=shorten_label(problem.label), xlabel="target accuracy, %")
        label_rows(axes, list(problem.methods))
    figure.legend(handles.values(), handles, loc="outside upper center", ncols=3, frameon=False)
    return figure


def _plot_taxonomy(taxonomy: Taxonomy, problem: Problem, record: Record) -> Figure:
    domains = record["encodings"]["domains"]
    leaf_indices = match_names(domains, taxonomy.leaves, "leaf")
    grid = np.full((len(problem.methods), len(taxonomy.leaves)), np.nan)
    for row, results in enumerate(problem.methods.values()):
        accuracy = results.get_breakdown("per_source").mean().to_dict()
        accuracy |= results.get_breakdown("per_domain").mean().dropna().to_dict()
        grid[row, leaf_indices] = [accuracy.get(domain, np.nan) for domain in domains]
    leaf_labels = [shorten_label(leaf) for leaf in taxonomy.leaves]
    size = (3.5 + 0.16 * len(leaf_labels), 2 + 0.24 * len(grid) + 0.08 * max(map(len, leaf_labels)))
    figure = Figure(size, layout="constrained")
    tree_axes, grid_axes = figure.subplots(2, sharex=True, height_ratios=[5, len(grid)])
    for xs, ys in taxonomy.compute_branch_coordinates():
        tree_axes.plot(xs, ys, color="0.3", linewidth=1)
    tree_axes.axis("off")
    source_indices = leaf_indices[: record["encodings"]["sources"]]
    tree_axes.scatter(source_indices, [0] * len(source_indices), color="k", zorder=3, clip_on=False, label="source")
    tree_axes.legend(frameon=False, loc="lower left", bbox_to_anchor=(1, 0))
    figure.colorbar(
        grid_axes.imshow(grid, "RdYlBu", vmin=0, vmax=100, aspect="auto"), ax=grid_axes, label="accuracy, %"
    )
    label_rows(grid_axes, list(problem.methods))
    grid_axes.set_xticks(range(len(leaf_labels)), leaf_labels, rotation=90)
    return figure


def _plot_encodings(records: Mapping[str, Record]) -> Figure:
    figure, panels = create_panels(len(records), 4, 2.9, 2.5)
    for axes, (label, record) in zip(panels, records.items(), strict=True):
        domain, y, coordinates = read_encodings(record)
        leaves = Taxonomy.from_newick(record["newick"]).leaves
        leaf_index = np.array(match_names(record["encodings"]["domains"], leaves, "leaf"))[domain]
        markers = np.array(list("o^sDv+"))[y % 6]
        for marker in np.unique(markers):
            mask = markers == marker
            points = axes.scatter(
                *coordinates[mask, :2].T, s=12, c=leaf_index[mask], vmin=0, vmax=len(leaves) - 1, marker=str(marker)
            )
        axes.set(title=label, xticks=[], yticks=[])
    figure.colorbar(points, ax=panels, label="domain, in the order of the leaves", shrink=0.7)
    figure.supxlabel("first two principal components; the marker is the class", fontsize=9)
    return figure
