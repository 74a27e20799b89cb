"""Reference implementations of FOND (`refimpl.fond`) and TSDA (`refimpl.tsda`)."""

__version__ = "0.4.0"
