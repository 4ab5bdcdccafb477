import shutil
import sys
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

sys.path.insert(0, str(Path(__file__).parent))

from buildkit.native import build_extension
from buildkit.toolkit import find_toolkit


class BuildWithNinja(build_ext):
    def build_extension(self, ext: Extension) -> None:
        target = Path(self.get_ext_fullpath(ext.name))
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy2(build_extension(Path("build/native"), find_toolkit()), target)


setup(
    ext_modules=[Extension("pyguard_kernels._native", sources=[])],
    cmdclass={"build_ext": BuildWithNinja},
)
