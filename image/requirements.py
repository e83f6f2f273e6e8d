"""Prints what one extra of dpojob needs, so that an image can install it in a layer before the source."""

import sys
import tomllib
from pathlib import Path

project = tomllib.loads(Path(sys.argv[1]).read_text())["project"]
print(*project["dependencies"], *project["optional-dependencies"][sys.argv[2]], sep="\n")
