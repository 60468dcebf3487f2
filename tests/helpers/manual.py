"""The code blocks of the README and docs."""

import re
import shlex
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGES = {
    path.name: path.read_text(encoding="utf-8")
    for path in [ROOT / "README.md", *ROOT.glob("docs/*.md")]
}


def find_code_blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", PAGES[page], re.DOTALL)


def find_commands(page):
    lines = "".join(find_code_blocks(page, "sh")).splitlines()
    return [shlex.split(line)[1:] for line in lines if line.startswith("trialwise ")]
