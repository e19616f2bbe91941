# Builds the simulator into $(OUT). It needs nvcc from CUDA 13, as the torch that it runs under has.
CSRC := ../../csrc
OUT ?= ../../build/cuda_simulator
PYTHON ?= python3

TOOLKIT := $(shell nvcc --dryrun -c $(CSRC)/tokens/expand_cuda.cu 2>&1 | sed -n 's/^.. TOP=//p' | head -1)
# PTX arithmetic wraps, and its loads and stores ignore types.
FLAGS := -std=c++17 -O1 -fPIC -fwrapv -fno-strict-aliasing -Wall -Wextra -Werror \
  -Iruntime -isystem $(TOOLKIT)/include

all: $(OUT)/libcuda.so.1 $(OUT)/pool_allocator.so

$(OUT)/libcuda.so.1: $(wildcard runtime/*) $(OUT)/kernels.cpp
	$(CXX) $(FLAGS) -shared -Wl,-soname,libcuda.so.1 $(filter %.cpp,$^) -o $@

$(OUT)/pool_allocator.so: pool_allocator.cpp
	@mkdir -p $(@D)
	$(CXX) $(FLAGS) -shared $< -o $@

$(OUT)/kernels.cpp: translate_ptx.py $(shell find $(CSRC) -name '*.h' -o -name '*.cu')
	@mkdir -p $(@D)
	nvcc -std=c++17 -O3 -arch=sm_90 -I$(CSRC) -I$(CSRC)/include -ptx $(CSRC)/tokens/expand_cuda.cu -o $(OUT)/kernels.ptx
	$(PYTHON) translate_ptx.py $(OUT)/kernels.ptx >$@

.DELETE_ON_ERROR:
