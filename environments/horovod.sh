#!/usr/bin/env bash
# Usage: environments/horovod.sh [OPTIONS OF pip install]
# Builds Horovod for `--backend horovod` and installs it into the active environment. Its last release does not compile
# against current torch as it is, so two build files are patched. It needs g++, and the mpicxx of the MPI library that
# mpi4py loads first on the PATH.
#
# For GPUs, set HOROVOD_GPU_OPERATIONS=NCCL and, if needed, HOROVOD_CUDA_HOME and HOROVOD_NCCL_HOME.
# CXXFLAGS=-O0 shortens the build.
set -euo pipefail
version=0.28.1
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

# CMake 4 refuses Horovod's build files.
python -m pip install --quiet --target "$work/tools" setuptools wheel cffi 'cmake>=3.13,<4'
export PYTHONPATH=$work/tools HOROVOD_CMAKE=$work/tools/cmake/data/bin/cmake
HOROVOD_WITHOUT_PYTORCH=1 python -m pip download --quiet --dest "$work" --no-deps --no-binary horovod \
    --no-build-isolation "horovod==$version"
tar -xf "$work/horovod-$version.tar.gz" -C "$work"
source=$work/horovod-$version

sed -i 's/CMAKE_CXX_STANDARD 14/CMAKE_CXX_STANDARD 20/' "$source/horovod/torch/CMakeLists.txt"
# Python 3.12 removed distutils.
sed -i "s/from distutils.sysconfig import get_python_inc; print(get_python_inc())/import sysconfig; print(sysconfig.get_path('include'))/" \
    "$source/horovod/torch/CMakeLists.txt"
sed -i "s/^string(REPLACE \"-O2\" \"-O3\".*/set(CMAKE_CXX_FLAGS_RELWITHDEBINFO \"${CXXFLAGS:--O2} -DNDEBUG\")/" \
    "$source/CMakeLists.txt"
if [[ -z ${HOROVOD_GPU_OPERATIONS:-} ]]; then
    sed -i 's/^string(TOUPPER "${Pytorch_CUDA}" Pytorch_CUDA)/set(Pytorch_CUDA FALSE)/' \
        "$source/cmake/Modules/FindPytorch.cmake"
fi

export HOROVOD_WITH_PYTORCH=1 HOROVOD_WITH_MPI=1
export HOROVOD_WITHOUT_GLOO=1 HOROVOD_WITHOUT_TENSORFLOW=1 HOROVOD_WITHOUT_MXNET=1
MAKEFLAGS=-j${JOBS:-$(nproc)} python -m pip install --quiet --no-deps --no-build-isolation "$@" "$source"
