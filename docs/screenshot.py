"""`python -m docs.screenshot REPORT.json [PICTURE.png [HEIGHT]]`: the top of a report's page, for the README."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from onnxtrt.report import Report

_WIDTH = 1160
_OFFLINE = "--no-first-run --disable-background-networking --disable-component-update --disable-quic --disable-sync"


def main(report: str, picture: str = "docs/report.png", height: str = "1000") -> None:
    browser = shutil.which("chromium") or shutil.which("chromium-browser") or sys.exit("Install Chromium.")
    with tempfile.TemporaryDirectory() as folder:
        Report.from_dict(json.loads(Path(report).read_bytes())).save(page := Path(folder, "report.html"))
        flags = ["--headless", "--disable-gpu", "--hide-scrollbars", *_OFFLINE.split(), f"--user-data-dir={folder}"]
        flags += ["--no-sandbox"] * (hasattr(os, "geteuid") and os.geteuid() == 0)
        flags += [f"--window-size={_WIDTH},{height}", f"--screenshot={Path(picture).absolute()}"]
        subprocess.run([browser, *flags, page.as_uri()], check=True, capture_output=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
