"""One file to or from memory: volumes, segments, tables and configs. It knows nothing of data sets."""
