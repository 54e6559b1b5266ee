"""Recognizes the outputs of release 0.1.0, which have no checksum marker, by their content.

Current output must not match these signatures. Otherwise a file that a user has edited, and whose
marker they have deleted, would lose its protection.
"""

import re
import struct
import zlib
from itertools import product

import numpy as np
from numpy.typing import NDArray

from symbackprop.support.provenance import PNG_SIGNATURE

_MODULE = (
    # Any other public definition, or a main block, was added by hand.
    r"(?!.*\n(?:def (?!_|(?:loss|loss_and_grad|predict|input_jacobian|init_params)\()"
    r"|class [^_]|if __name__))"
    r'"""Loss and gradients of\s.*\nWritten by symbackprop, for NumPy 2 or later\. To change it, '
    r"edit the model and export it again\.\n.*"
)
_LATEX_DOCUMENT = (
    re.escape(r"""\documentclass[11pt]{article}
\usepackage[margin=1.1in]{geometry}
\usepackage{amsmath}
\usepackage{tikz}
\setlength{\parindent}{0pt}
\setlength{\parskip}{0.6em}
\setlength{\jot}{0.55em}
\everydisplay\expandafter{\the\everydisplay
""")
    + r"(?=.*\\label\{[^}\n]*-(?:grad-|backward-pass|loss)).*\n\\end\{document\}\n"
)
_LATEX_FRAGMENT = (
    r"% Needs \\usepackage\{amsmath\}[^\n]*\n\\begingroup\n\\emergencystretch=4em\n"
    r".*\n\\par\\endgroup\n"
)
_RST_INDEX = re.escape(""".. index::
   single: back-propagation
   single: chain rule
   single: gradient
   single: neural network; layer

""")
_RST_BACKWARD_PASS = r"(?=.*\.\. _\S+-backward-pass:\n\nThe backward pass\n-{17}\n)"
_SPHINX_DOCUMENT = rf"{_RST_INDEX}{_RST_BACKWARD_PASS}.*"
_DOCUTILS_DOCUMENT = rf"{_RST_BACKWARD_PASS}(?=.*\n *\\qquad \\text\{{\(1\)\}}\n).*"
# With `--part equations` there is only an optional title, and then math directives.
_RST_EQUATIONS = (
    r"(?=.*:(?:label|name): \S+-(?:grad-\S+|loss)\n)(?=.*(?:\\partial|\\delta|\\bar|\\overline))"
    r"(?:\.\. _\S+:\n\n[^\n]+\n=+\n\n)?(?:\.\. math::\n(?:   [^\n]*\n|\n)++)+"
)
_TEXT_SIGNATURES = (
    _MODULE,
    _LATEX_DOCUMENT,
    _LATEX_FRAGMENT,
    _SPHINX_DOCUMENT,
    _DOCUTILS_DOCUMENT,
    _RST_EQUATIONS,
)

_MAX_WIDTH, _MAX_HEIGHT = 1360, 1600
_RGBA_8_BIT = bytes([8, 6, 0, 0, 0])
# As RGBA. They are copied from the figure's palette, which is free to change.
_FILL_COLORS = {0xE3F1E6FF, 0xFDF3D8FF, 0xE1ECF9FF, 0xFBE4DCFF}
_OTHER_COLORS = {0xFFFFFFFF, 0x1F2933FF, 0x52606DFF, 0xA9B3BDFF, 0xC2410CFF}


def is_unmarked_output(data: bytes) -> bool:
    """Return whether `data` is a module, a LaTeX or RST document, or a PNG figure of 0.1.0."""
    if data.startswith(PNG_SIGNATURE):
        return _is_figure(data)
    text = data.decode(errors="replace").replace("\r\n", "\n")
    return any(re.fullmatch(signature, text, re.DOTALL) for signature in _TEXT_SIGNATURES)


def _is_figure(png: bytes) -> bool:
    """Return whether `png` has the rasterizer's chunks, and solid areas only in our palette."""
    try:
        width, height, pixel_format, length, chunk_type = struct.unpack_from(">16xII5s4xI4s", png)
        # The chunks are exactly IHDR, one IDAT and IEND.
        if (pixel_format, chunk_type, len(png)) != (_RGBA_8_BIT, b"IDAT", length + 57):
            return False
        if not (2 < width <= _MAX_WIDTH and 2 < height <= _MAX_HEIGHT):
            return False
        raw = zlib.decompressobj().decompress(png[41:], height * (4 * width + 1))
        pixels = _decode_scanlines(np.frombuffer(raw, np.uint8).reshape(height, 4 * width + 1))
    except (struct.error, zlib.error, ValueError):
        return False
    # Antialiasing blends colors, but not over a 3 by 3 block.
    centers = pixels[1:-1, 1:-1]
    is_solid = np.ones(centers.shape, bool)
    for row, column in product(range(3), repeat=2):
        is_solid &= pixels[row : height - 2 + row, column : width - 2 + column] == centers
    colors = set(np.unique(centers[is_solid]).tolist())
    return len(colors & _FILL_COLORS) >= 2 and colors <= _FILL_COLORS | _OTHER_COLORS


def _decode_scanlines(scanlines: NDArray[np.uint8]) -> NDArray[np.uint32]:
    """Return one RGBA integer for each pixel of the filtered `scanlines` of a PNG.

    A pixel is predicted from its left and upper neighbors, so each antidiagonal is one step.
    """
    height, width = len(scanlines), scanlines.shape[1] // 4
    filter_types, residuals = scanlines[:, :1], scanlines[:, 1:].reshape(height, width, 4)
    padded = np.zeros((height + 1, width + 1, 4), np.int16)
    for diagonal in range(height + width - 1):
        rows = np.arange(max(0, diagonal - width + 1), min(height, diagonal + 1))
        columns = diagonal - rows
        left, up, corner = (padded[rows + i, columns + j] for i, j in ((1, 0), (0, 1), (0, 0)))
        neighbors = np.stack([left, up, corner])
        paeth = np.choose(abs(left + up - corner - neighbors).argmin(axis=0), neighbors)
        prediction = np.choose(filter_types[rows], [0 * left, left, up, (left + up) // 2, paeth])
        padded[rows + 1, columns + 1] = (residuals[rows, columns] + prediction) % 256
    return padded[1:, 1:].astype(np.uint8).view(">u4")[..., 0]
