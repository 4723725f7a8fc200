"""The report on a trained model: one page that needs no other file, a table of the images, and the figures as SVG."""

from .page import write_report

__all__ = ["write_report"]
