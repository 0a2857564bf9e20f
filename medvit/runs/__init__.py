"""The run folder: its layout, its stored config, its card and its ONNX file."""
