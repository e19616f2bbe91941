# Test programs, built into $(OUT). The Python tests call this, and run what it builds.
ROOT := ../..
OUT ?= $(ROOT)/build/native
PYTHON ?= python3

FLAGS := -std=c++17 -O1 -g1 -fPIC -pthread -Wall -Wextra -Werror -I$(ROOT)/csrc -I$(ROOT)/csrc/include
ON_HOST := -D__CUDACC__ -Icuda_shim
HEADERS := $(shell find $(ROOT)/csrc . -name '*.h')
SOURCES := $(basename $(shell find $(ROOT)/csrc -name '*.cpp' -printf '%P\n'))
BINDINGS := $(filter-out python/cuda_module,$(filter python/%,$(SOURCES)))
ARRAYS := $(filter records/% series/%,$(SOURCES))
CORE := $(filter-out python/% $(ARRAYS),$(SOURCES))
PYBIND = -fvisibility=hidden $(patsubst -I%,-isystem %,$(shell $(PYTHON) -m pybind11 --includes))
FLAGS_address := -fsanitize=address,undefined -fno-sanitize-recover=all -D_GLIBCXX_ASSERTIONS
FLAGS_thread := -fsanitize=thread
vpath %.cpp $(ROOT)/csrc

define sanitizer
$(OUT)/$(1)/%.o: %.cpp $(HEADERS)
	@mkdir -p $$(@D)
	$(CXX) $(FLAGS) $(FLAGS_$(1)) -c $$< -o $$@
$(OUT)/$(1)/%_test: $(OUT)/$(1)/%_test.o $(CORE:%=$(OUT)/$(1)/%.o)
	$(CXX) $(FLAGS) $(FLAGS_$(1)) $$^ -o $$@
$(OUT)/$(1)/array_test.o: FLAGS += -O0  # it takes longer to optimise than to run
$(OUT)/$(1)/array_test: $(ARRAYS:%=$(OUT)/$(1)/%.o)
endef
$(eval $(call sanitizer,address))
$(eval $(call sanitizer,thread))

$(OUT)/address/kernel_test: $(OUT)/address/expand_cuda.o
$(OUT)/address/expand_cuda.o: $(ROOT)/csrc/tokens/expand_cuda.cu $(HEADERS)
	@mkdir -p $(@D)
	$(CXX) $(FLAGS) $(FLAGS_address) $(ON_HOST) -x c++ -c $< -o $@

# torchshards._C with ASan, for tests/asan.sh. It shares its other objects with the programs above.
# Bindings are slow to compile, so they are not optimised, and only those that parse are checked.
$(OUT)/address/_C.so: $(addprefix $(OUT)/address/,$(addsuffix .o,$(BINDINGS) $(ARRAYS) $(CORE)))
	$(CXX) $(FLAGS) $(FLAGS_address) -shared $^ -o $@
$(BINDINGS:%=$(OUT)/address/%.o): $(OUT)/address/%.o: %.cpp $(HEADERS)
	@mkdir -p $(@D)
	$(CXX) $(FLAGS) -O0 $(if $(filter python/records python/series,$*),$(FLAGS_address),-g0) $(PYBIND) -c $< -o $@

# torchshards._cuda, binding and all, with its kernels running on the host.
$(OUT)/_cuda.so: $(ROOT)/csrc/tokens/expand_cuda.cu $(ROOT)/csrc/python/cuda_module.cpp $(HEADERS)
	@mkdir -p $(@D)
	$(CXX) $(FLAGS) $(ON_HOST) -shared $(PYBIND) -x c++ $(filter-out %.h,$^) -o $@

.SECONDARY:
