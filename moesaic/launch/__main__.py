import sys

from moesaic.launch.cli import main

sys.exit(main(["serve", *sys.argv[1:]]))
