"""Compares the public API with its snapshot. Run `cargo doc --no-deps` first.

A line that goes or changes is a break. After an addition, pass --update.
"""

import difflib
import html
import json
import re
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
SNAPSHOT = ROOT / ".ci/public-api.txt"
# A page's own declaration, and the headings of its methods and impls.
DECLARATION = re.compile(r'<pre class="rust item-decl">(.*?)</pre>', re.S)
HEADING = re.compile(r'<h[34] class="code-header">(.*?)</h[34]>', re.S)
PART_OF_AN_IMPL = re.compile(r"type |impl(?!.*StructuralPartialEq)")
# The other automatic traits come and go with the compiler.
SEND_OR_SYNC = re.compile(r"impl(<.*?>)? !?(Send|Sync) for ")


def text(markup):
    markup = re.sub(r"<summary.*?</summary>", "", markup).replace('<div class="where">', " ")
    return html.unescape(re.sub(r"<[^>]*>", "", markup.replace("</div>", "\n")))


def section(page, name):
    found = re.search(f'<h2 id="{name}"(.*?)(<h2 id="[a-z-]*" class="section-header"|$)', page, re.S)
    return [" ".join(text(it).split()) for it in HEADING.findall(found[1])] if found else []


def describe(page):
    declaration = text(DECLARATION.search(page)[1]).splitlines()
    yield from (line.rstrip() for line in declaration if line.strip())
    yield from section(page, "implementations") + section(page, "implementors")
    yield from section(page, "foreign-impls")
    yield from (it for it in section(page, "trait-implementations") if PART_OF_AN_IMPL.match(it))
    automatic = section(page, "synthetic-implementations")
    yield from (it.split(" where")[0] for it in automatic if SEND_OR_SYNC.match(it))


command = ["cargo", "metadata", "--no-deps", "--format-version", "1"]
metadata = json.loads(subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, check=True).stdout)
pages = sorted(Path(metadata["target_directory"], "doc/burn_offload").glob("*.*.html"))
(package,) = (it for it in metadata["packages"] if it["name"] == "burn-offload")
lines = [f"feature {name}" for name in sorted(package["features"])]
for path in pages:
    lines += ["", *describe(path.read_text(encoding="utf-8"))]

if not pages:
    sys.exit("there are no docs to read; run `cargo doc --no-deps`")
if "--update" in sys.argv:
    SNAPSHOT.write_text("\n".join(lines) + "\n", encoding="utf-8")
expected = SNAPSHOT.read_text(encoding="utf-8").splitlines()
if changes := list(difflib.unified_diff(expected, lines, "snapshot", "now", lineterm="")):
    sys.exit("\n".join(changes) + "\n\n" + __doc__.splitlines()[-1])
