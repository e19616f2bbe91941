# Test programs, built into $(OUT). The Python tests call this, and run what it builds.
ROOT := ../..
OUT ?= $(ROOT)/build/native
PYTHON ?= python3

FLAGS := -std=c++17 -O1 -g1 -pthread -Wall -Wextra -Werror -I$(ROOT)/csrc -I$(ROOT)/csrc/include
ON_HOST := -D__CUDACC__ -Icuda_shim
HEADERS := $(wildcard $(ROOT)/csrc/*.h $(ROOT)/csrc/include/*/*.h *.h cuda_shim/*.h)
# Arrays reach their own parsers only from Python, whose tests damage their files.
CORE := $(filter-out module% array_% record% series% crc32c,$(notdir $(basename $(wildcard $(ROOT)/csrc/*.cpp))))
FLAGS_address := -fsanitize=address,undefined -fno-sanitize-recover=all -D_GLIBCXX_ASSERTIONS
FLAGS_thread := -fsanitize=thread
vpath %.cpp $(ROOT)/csrc

define sanitizer
$(OUT)/$(1)/%.o: %.cpp $(HEADERS)
	@mkdir -p $$(@D)
	$(CXX) $(FLAGS) $(FLAGS_$(1)) -c $$< -o $$@
$(OUT)/$(1)/%_test: $(OUT)/$(1)/%_test.o $(CORE:%=$(OUT)/$(1)/%.o)
	$(CXX) $(FLAGS) $(FLAGS_$(1)) $$^ -o $$@
endef
$(eval $(call sanitizer,address))
$(eval $(call sanitizer,thread))

$(OUT)/address/kernel_test: $(OUT)/address/expand_cuda.o
$(OUT)/address/expand_cuda.o: $(ROOT)/csrc/expand_cuda.cu $(HEADERS)
	@mkdir -p $(@D)
	$(CXX) $(FLAGS) $(FLAGS_address) $(ON_HOST) -x c++ -c $< -o $@

# torchshards._cuda, binding and all, with its kernels running on the host.
$(OUT)/_cuda.so: $(ROOT)/csrc/expand_cuda.cu $(ROOT)/csrc/module_cuda.cpp $(HEADERS)
	@mkdir -p $(@D)
	$(CXX) $(FLAGS) $(ON_HOST) -shared -fPIC -fvisibility=hidden \
	  $(patsubst -I%,-isystem %,$(shell $(PYTHON) -m pybind11 --includes)) \
	  -x c++ $(filter-out %.h,$^) -o $@

.SECONDARY:
