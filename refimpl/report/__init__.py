"""Records become tables, figures and one page. Nothing here trains or reads a data set."""

__lazy_modules__ = ["refimpl.report.writer"]

from .writer import check_report_directory, pack_records, write_report

__all__ = ["check_report_directory", "pack_records", "write_report"]
