"""Finding the mathematics in RST, LaTeX and Markdown source, with its line numbers."""
