# Each target sets up what it needs in .venv. docs/install.md describes them.

PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/pip install -c requirements/lock.txt
GPUS := 7.5 8.0+PTX 9.0 10.0 12.0
JOBS := auto
SANITIZERS := -fsanitize=address,undefined -fno-sanitize-recover=all -O1 -g1
GPU_TOOLS := memcheck initcheck racecheck
NOT_OF_KERNELS := data segment test_compile.py test_tracers.py test_graphed.py test_demos.py test_docs.py test_install.py

# NVIDIA's compiler wheels, if the CUDA kernels are wanted and no toolkit will do.
ADD_NVCC := $(BIN)/python build_support/toolkit.py | xargs -r $(PIP)

# The CUDA kernels take minutes to build, and are no use without a driver.
ifeq ($(shell command -v nvidia-smi),)
export SPARSEPOOL_CUDA ?= 0
endif

.PHONY: demo test lint cuda wheel sanitize sanitize-gpu $(GPU_TOOLS) benchmark kernels clean
.NOTPARALLEL:

demo: kernels
	$(BIN)/sparsepool demo

# Idle OpenMP threads must sleep, or they would spin on the other workers' cores.
# A hundred tests start Python anew, and without bytecode each would compile the package again.
test: kernels
	OMP_WAIT_POLICY=passive PYTHONDONTWRITEBYTECODE= \
	$(BIN)/pytest -n $(JOBS) --maxprocesses 4 --dist loadfile $(TESTS)

lint: .venv/linters
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy sparsepool
	find csrc -type f | xargs $(BIN)/clang-format --dry-run -Werror

# Needs no GPU. The import finds kernels that are declared and never defined.
cuda wheel: export SPARSEPOOL_CUDA = 1
# Flags of its own give the build a folder of its own, so that it can run beside the other targets.
cuda: .venv/builders
	$(ADD_NVCC)
	TORCH_CUDA_ARCH_LIST="$(GPUS)" SPARSEPOOL_CPU=generic CXXFLAGS=-O0 \
	$(BIN)/python setup.py -q build --build-lib build/cuda
	PYTHONPATH=build/cuda/sparsepool/kernels $(BIN)/python -c "import _cuda; print('Built for', _cuda.gpus)"

# Torch brings libgomp, and a second copy would run a second pool of threads.
wheel: .venv/packagers
	rm -rf build/wheel
	TORCH_CUDA_ARCH_LIST="$(GPUS)" $(BIN)/python -m build --wheel --outdir build/wheel
	PATH="$(BIN):$$PATH" auditwheel repair --exclude libgomp.so.1 --wheel-dir dist build/wheel/*.whl

# Python itself is not instrumented, so the runtime is preloaded, with the C++ library whose exceptions it
# intercepts. A report ends the process, and would be lost if pytest held the file descriptors.
sanitize: .venv/installed
	SPARSEPOOL_CUDA=0 CXXFLAGS="$(SANITIZERS)" $(BIN)/python setup.py -q build --build-lib build/sanitize
	LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)" \
	ASAN_OPTIONS=detect_leaks=0:allocator_may_return_null=1 \
	$(BIN)/pytest -o pythonpath="build/sanitize . tests" --capture=sys \
	-m "not gpu" -k "not portable" $(addprefix --ignore tests/,$(NOT_OF_KERNELS)) $(TESTS)

sanitize-gpu: $(GPU_TOOLS)

# Without torch's cache every tensor is an allocation of its own, whose ends and unwritten bytes a tool can see.
memcheck initcheck: export PYTORCH_NO_CUDA_MEMORY_CACHING = 1
# Initcheck must watch torch's kernels too, or it would miss what they write.
memcheck racecheck: WATCHED = --kernel-name kns=sparsepool
# NCCL asks for kernels of its own that the card lacks, and memcheck reports each refusal.
memcheck: SPARED = --deselect tests/test_sync_batch_norm.py::test_nccl_with_one_rank
# Torch's own sum, in this test's float64 reference, reads memory that it has not written.
initcheck: SPARED = --deselect tests/test_groups.py::test_a_large_depthwise_layer_is_right_and_reproducible
MARKS = gpu
racecheck: MARKS += and not large
# Host backtraces keep Python's frames alive, and with them tensors that some tests expect to be freed.
$(GPU_TOOLS): kernels
	compute-sanitizer --tool $@ $(WATCHED) --show-backtrace device --error-exitcode 1 \
	$(BIN)/python -m pytest -m "$(MARKS)" $(SPARED) \
	$(addprefix --ignore tests/,$(NOT_OF_KERNELS) test_gpu_limits.py test_torch_behaviour.py) $(TESTS)

# docs/performance.md says what this needs.
benchmark: kernels
	for script in unet graphed minkowski_unet cards layers scaling depthwise report; do $(BIN)/python benchmarks/$$script.py || exit; done

kernels: .venv/installed
	$(ADD_NVCC)
	$(BIN)/python setup.py -q build_ext --inplace

clean:
	rm -rf .venv build dist *.egg-info sparsepool/kernels/*.so

.venv/builders: requirements/build.txt requirements/lock.txt
	$(PYTHON) -m venv .venv
	$(PIP) -r requirements/build.txt
	touch $@

# An isolated build would find pybind11 in another place than `kernels` does, and compile the bindings twice.
# pip shows no progress, so the long CUDA build is left to `kernels`.
.venv/installed: .venv/builders pyproject.toml requirements/torch.txt
	$(PIP) -r requirements/torch.txt
	SPARSEPOOL_CUDA=0 $(PIP) --no-build-isolation -e ".[test]"
	touch $@

.venv/linters: .venv/installed requirements/lint.txt
	$(PIP) -r requirements/lint.txt
	touch $@

.venv/packagers: .venv/installed requirements/wheel.txt
	$(PIP) -r requirements/wheel.txt
	touch $@
