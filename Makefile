# JetPack's packages are for the system's Python. Elsewhere take the project's version, if it is installed.
PYTHON ?= $(if $(wildcard /etc/nv_tegra_release),/usr/bin/python3,$(shell \
	name=python$$(cat .python-version); $$name -c '' 2>/dev/null && echo $$name || echo python3))
DATA ?=
# What `test-gpu` adds. On a Jetson, JetPack has TensorRT and ONNX Runtime already: set it empty.
GPU_PACKAGES ?= tensorrt onnxruntime-gpu

CONDA_CREATE = micromamba create --yes --quiet --override-channels --channel conda-forge --prefix
need = @command -v $(1) >/dev/null || { echo "This needs $(1): $(2)" >&2; exit 1; }

.PHONY: demo test test-gpu test-arm lint

demo: .venv/demo.installed
	.venv/bin/python -m fbn_benchmarks.demo $(if $(DATA),--data "$(DATA)")

test: .venv/dev.installed
	OMP_NUM_THREADS=1 .venv/bin/pytest --numprocesses 2 --dist worksteal

test-gpu: .venv-gpu/installed
	.venv-gpu/bin/pytest --gpu -m gpu

test-arm: .venv-arm/installed
	$(call need,qemu-aarch64-static,sudo apt install qemu-user-static)
	.venv-arm/bin/board-python -m pytest tests/arm

lint: .venv/dev.installed
	.venv/bin/ruff check
	.venv/bin/ruff format --check
	.venv/bin/mypy
	.venv/bin/lint-imports

.venv/demo.installed: EXTRAS = cpu,train
.venv/dev.installed: EXTRAS = dev
.venv/%.installed: pyproject.toml
	$(PYTHON) -m venv .venv
	.venv/bin/pip install --quiet --editable '.[$(EXTRAS)]'
	touch $@

# Apart, because onnxruntime and onnxruntime-gpu overwrite each other.
.venv-gpu/installed: pyproject.toml
	$(PYTHON) -m venv --system-site-packages .venv-gpu
	.venv-gpu/bin/pip install --quiet --editable '.[gpu,test]' $(GPU_PACKAGES)
	touch $@

# JetPack 6's versions of Python, NumPy and OpenCV, under qemu.
.venv-arm/installed: pyproject.toml tests/arm/board-python
	$(call need,qemu-aarch64-static,sudo apt install qemu-user-static)
	$(call need,micromamba,see https://mamba.readthedocs.io)
	rm -rf .venv-arm
	CONDA_OVERRIDE_GLIBC=2.35 $(CONDA_CREATE) "$(CURDIR)/.venv-arm" --platform linux-aarch64 \
		python=3.10 pip libstdcxx sysroot_linux-aarch64=2.34
	cp tests/arm/board-python .venv-arm/bin
	.venv-arm/bin/board-python -m pip install --quiet --no-compile --only-binary :all: \
		--editable '.[cpu,serve,video]' 'numpy<2' 'opencv-python-headless==4.8.*' hypothesis pytest
	touch $@

# For tests/driver. pip's pycuda compiles against the CUDA toolkit, while conda-forge's is built already.
.venv-pycuda: .python-version
	$(call need,micromamba,see https://mamba.readthedocs.io)
	rm -rf $@
	$(CONDA_CREATE) "$(CURDIR)/$@" pycuda python=$$($(PYTHON) -c 'import sys; print("%d.%d" % sys.version_info[:2])') \
		|| { rm -rf $@; exit 1; }
