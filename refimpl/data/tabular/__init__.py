"""Feature tables and arrays: reading them into a `Dataset`, and preprocessing their columns."""

from .domains import get_domain_names
from .frames import to_dataframe, to_label_frame
from .labels import get_class_values, match_labels, read_values
from .preprocessor import TabularPreprocessor
from .readers import attach_benchmark_taxonomy, from_arrays, from_memory, read_dataset

__all__ = [
    "TabularPreprocessor",
    "attach_benchmark_taxonomy",
    "from_arrays",
    "from_memory",
    "get_class_values",
    "get_domain_names",
    "match_labels",
    "read_dataset",
    "read_values",
    "to_dataframe",
    "to_label_frame",
]
