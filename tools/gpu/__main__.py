import sys

from tools.gpu.command import main
from tools.gpu.stages import stages_for

sys.exit(main(stages_for))
