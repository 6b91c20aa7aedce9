import sys

from renalkit.cli.main import run

sys.exit(run())
