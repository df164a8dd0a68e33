import sys

from moesaic.cli.main import main

sys.exit(main(["serve", *sys.argv[1:]]))
