# Each target sets up what it needs in .venv. It takes Python 3.11 or later and a C compiler.
PYTHON ?= python3
BIN := .venv/bin
NATIVE := CMakeLists.txt $(shell find src -name '*.c' -o -name '*.h' -o -name '*.pyx' -o -name '*.pxd')
DEMO := build/demo
OLDEST_PYTHON := 3.11
NEWEST_PYTHON := 3.14

# Bytecode is written on first import. pip would compile all of TensorFlow and PyTorch, and the tests start hundreds
# of processes that must not compile it again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: wheel test-pythons test-windows macos-kernels lint-workflows
.PHONY: demo stock naga test test-targets test-gpus test-pytorch lint benchmark speech fuzz clean

demo: .venv/installed
	$(BIN)/python examples/train_shapes.py $(DEMO)
	$(BIN)/mnnconv convert $(DEMO)/shapes.onnx -o $(DEMO)/shapes.mnn
	$(BIN)/mnnconv verify $(DEMO)/shapes.mnn --against $(DEMO)/shapes.onnx
	$(BIN)/mnnconv bench $(DEMO)/shapes.mnn --profile

# Stock MNN's Arm wheel under QEMU, and its older releases. The tests that need them skip without this.
stock: | $(BIN)/pip
	$(BIN)/python scripts/setup_stock.py

# The translator that wgpu uses, to check the shaders for Metal. That test skips without this.
naga:
	npm install --silent --ignore-scripts --no-audit --no-fund --prefix build/naga naga-wasm@30.1.0

test: .venv/development
	OPENBLAS_NUM_THREADS=1 $(BIN)/pytest -n auto --maxprocesses 4 --dist loadfile $(TESTS)

# Every test's files on all the emulated cores and older releases, and all the real models there. It takes hours.
test-targets: stock
	$(MAKE) test TESTS="--targets=every $(TESTS)"

# Every GPU test on OpenCL, Vulkan and OpenGL, with the real models against their sources.
test-gpus: naga
	$(MAKE) test TESTS="--gpus=every tests/runtime/gpu"

# Architectures from timm, torchvision and transformers, beside their way through ONNX. The first run exports them.
test-pytorch: build/pytorch-venv/installed
	build/pytorch-venv/bin/python -m benchmarks.pytorch_models

# A manylinux wheel in dist/, which is then installed and used without a compiler. These four targets take micromamba.
wheel: .venv/packaging
	scripts/linux_wheel.sh $$($(BIN)/python -c 'import sysconfig; print(sysconfig.get_python_version())')

# The same in the oldest Python with the lowest dependencies, and in the newest with the newest.
test-pythons: .venv/packaging
	scripts/linux_wheel.sh $(OLDEST_PYTHON) lowest
	scripts/linux_wheel.sh $(NEWEST_PYTHON)

# A Windows wheel in dist/, which is then used and tested in a Windows Python under Wine.
# The tests that are left out need symbolic links, which Wine lacks, or expect Unix.
WINDOWS_TESTS := tests/test_system.py tests/test_files.py tests/test_staging.py tests/cli/test_convert.py \
	tests/cli/test_quantize.py tests/runtime/test_session.py -k 'not (link or fork or stale or unwritable)'
test-windows: .venv/packaging
	scripts/windows_wheel.sh $(or $(TESTS),$(WINDOWS_TESTS))

lint-workflows: build/actionlint
	build/actionlint/bin/actionlint .github/workflows/*.yml

macos-kernels: .venv/packaging
	scripts/macos_kernels.sh

lint: .venv/development
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/mypy --platform win32 --cache-dir build/mypy-windows src/mnnconv/system.py
	$(BIN)/lint-imports

benchmark: .venv/benchmarks
	$(BIN)/python -m benchmarks.latency
	$(BIN)/python -m benchmarks.streams
	$(BIN)/python -m benchmarks.binding
	$(BIN)/python -m benchmarks.loading

# Converts a Piper voice, and has Whisper listen to it. It downloads both, and needs espeak-ng.
speech: .venv/development
	$(BIN)/python -m benchmarks.speech

fuzz: .venv/development stock
	$(BIN)/python -m fuzzing files --count 100000 --sanitize
	$(BIN)/python -m fuzzing graphs --count 2000
	$(BIN)/python -m fuzzing graphs --first 10000 --count 5000 --parameters
	$(BIN)/python -m fuzzing arm --count 2000

clean:
	rm -rf .venv build dist

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml $(NATIVE) | $(BIN)/pip
	$(BIN)/pip install --quiet --editable .
	touch $@

build/actionlint:
	micromamba create --quiet --yes --prefix $(abspath $@) --channel conda-forge actionlint

.venv/packaging: | $(BIN)/pip
	$(BIN)/pip install --quiet auditwheel patchelf uv
	touch $@

.venv/peers: requirements-dev.txt | $(BIN)/pip
	$(BIN)/pip install --quiet --no-compile -r requirements-dev.txt
	$(BIN)/pip uninstall --quiet --yes openvino-telemetry
	touch $@

# torchvision brings its own release of PyTorch, so it stays out of .venv.
build/pytorch-venv/installed: pyproject.toml $(NATIVE)
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet --no-compile MNN==3.6.1 onnxscript timm torch==2.14.1 torchvision==0.29.1 transformers
	$(@D)/bin/pip install --quiet --editable .
	touch $@

.venv/benchmarks: .venv/development requirements-benchmarks.txt
	$(BIN)/pip install --quiet -r requirements-benchmarks.txt
	touch $@

# After the peers, because stock MNN's wheel has scripts with the same names as ours.
.venv/development: .venv/peers pyproject.toml $(NATIVE)
	$(BIN)/pip install --quiet --no-compile --editable '.[torch,training,tensorflow,tflite,caffe,opencl,wgpu,llm]'
	touch .venv/installed $@
