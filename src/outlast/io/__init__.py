"""Table readers and writers, column parsing, text formatting and model files."""
