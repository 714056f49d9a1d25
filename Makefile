PYTHON ?= python3
DATA ?=
# What `test-gpu` adds. On a Jetson, JetPack has TensorRT and ONNX Runtime already: set it empty.
GPU_PACKAGES ?= tensorrt onnxruntime-gpu

.PHONY: demo test test-gpu lint

demo: .venv/demo.installed
	.venv/bin/python -m fbn_benchmarks.demo $(if $(DATA),--data "$(DATA)")

test: .venv/dev.installed
	OMP_NUM_THREADS=1 .venv/bin/pytest --numprocesses 2 --dist worksteal

test-gpu: .venv-gpu/installed
	.venv-gpu/bin/pytest --gpu -m gpu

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
