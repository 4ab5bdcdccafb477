import os
import shutil
import sys
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

sys.path.insert(0, str(Path(__file__).parent))

from buildkit.native import build_extension
from buildkit.requirements import require_compiler, require_working
from buildkit.toolkit import describe_build, find_toolkit


class BuildWithNinja(build_ext):
    def build_extension(self, ext: Extension) -> None:
        require_compiler()
        if toolkit := find_toolkit():
            require_working(toolkit)
        print(describe_build(toolkit), flush=True)
        folder = Path(os.environ.get("PYGUARD_BUILD_FOLDER", "build/native"))
        target = Path(self.get_ext_fullpath(ext.name))
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy2(build_extension(folder, toolkit), target)


setup(
    ext_modules=[Extension("pyguard_kernels._native", sources=[])],
    cmdclass={"build_ext": BuildWithNinja},
)
