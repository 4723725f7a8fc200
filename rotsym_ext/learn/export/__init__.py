"""A trained CNN as one ONNX file, which runs without this package or torch."""

from .onnx_file import export_onnx

__all__ = ["export_onnx"]
