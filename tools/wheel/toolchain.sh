#!/usr/bin/env bash
# Installs the compilers of the manylinux wheels from conda-forge, into build/wheel/toolchain.
set -euo pipefail
prefix="$PWD/build/wheel/toolchain"

if [ "$(uname -sm)" != "Linux x86_64" ]; then
  echo "The wheels are built on Linux for x86-64. Here, run: pip wheel --no-deps ." >&2
  exit 1
fi
if ! command -v micromamba >/dev/null; then
  echo "The wheel's compilers are installed by micromamba, which is not on PATH. To get it:" >&2
  echo "  conda install -c conda-forge micromamba" >&2
  echo "or see https://mamba.readthedocs.io/en/latest/installation/micromamba-installation.html" >&2
  exit 1
fi
create() { micromamba create --yes --quiet --override-channels -c conda-forge -p "$@"; }
echo "Installing GCC and nvcc into build/wheel/toolchain, which takes 1 GB."
rm -rf "$prefix"

# CUDA 12.9 is the last that compiles for compute capability 7.0.
create "$prefix" gxx_impl_linux-64=12.4 sysroot_linux-64=2.28 \
  cuda-nvcc-impl=12.9 cuda-cudart-static=12.9

# conda's GCC would write this folder into the extension, as a place to look for libraries.
sed -i "s|-rpath $prefix/lib||" "$prefix"/lib/gcc/*/*/specs

# manylinux_2_28 allows GCC 7's libstdc++. The extension links to that, and takes the few helpers
# that came later from the archive, as Red Hat's compilers do. So the process has one C++ runtime,
# which it needs because pybind11 hands exceptions between torch's modules and ours.
create "$prefix/gcc-7" --no-deps libstdcxx-ng=7.5
for library in "$prefix"/{lib,lib/gcc/*/*,x86_64-conda-linux-gnu/lib}/libstdc++.so; do
  rm -f "$library"
  echo "INPUT($prefix/gcc-7/lib/libstdc++.so.6 -l:libstdc++.a)" >"$library"
done
touch "$prefix/installed"
