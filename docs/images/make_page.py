"""Makes page.png, the README's picture of a page. It needs Chromium."""

import os
import subprocess
import tempfile
from pathlib import Path

import symbackprop as sb

# The start of the page, in two columns, without its notes.
LAYOUT = """<style>
html { overflow: hidden; }
article { max-width: none; height: 850px; padding: 20px 36px; columns: 2; column-gap: 72px;
  column-fill: auto; column-rule: 1px solid #d9dee3; }
aside, figcaption { display: none; }
h1 { margin-top: 0; font-size: 1.5rem; }
p { margin: 0.6rem 0; }
figure, .equation { margin: 0.2rem 0; }
h2, h3 { margin-top: 1rem; break-after: avoid; }
p:has(+ .equation) { break-after: avoid; }
</style>"""

with tempfile.TemporaryDirectory() as scratch:
    page = Path(scratch, "page.html")
    html = sb.derive(sb.example("simple-case")).render("html", title="Back-propagation")
    page.write_text(html.replace("</head>", f"{LAYOUT}</head>"), encoding="utf-8")
    command = [
        "chromium",
        "--headless",
        "--disable-gpu",
        "--disable-background-networking",
        "--disable-component-update",
        "--force-device-scale-factor=1.5",
        "--window-size=1240,890",
        f"--user-data-dir={scratch}",
        f"--screenshot={Path(__file__).resolve().with_name('page.png')}",
    ]
    if hasattr(os, "geteuid") and os.geteuid() == 0:
        command.append("--no-sandbox")
    subprocess.run([*command, page.as_uri()], check=True, capture_output=True)
