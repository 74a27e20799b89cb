"""The report's figures, drawn from the records. This is the only part of the package that needs matplotlib."""

from ..page import Picture
from ..studies import Study
from .fond import generate_fond_figures
from .overview import draw_claims, draw_held_out_scores, generate_gain_figures
from .tsda import generate_tsda_figures

__all__ = ["draw_claims", "draw_held_out_scores", "draw_study"]


def draw_study(study: Study) -> list[Picture]:
    """Return each figure that the records of `study` suffice for."""
    if gains := list(generate_gain_figures(study)):
        return gains
    problems = [
        problem
        for problem in study.problems
        if not problem.is_regression and any(results.trial_count for results in problem.methods.values())
    ]
    return [
        *generate_fond_figures([problem for problem in problems if not problem.is_adaptation]),
        *generate_tsda_figures([problem for problem in problems if problem.is_adaptation]),
    ]
