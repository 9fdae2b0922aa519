.PHONY: torch test-torch

# conda-forge's CPU build is a tenth the size of PyPI's, which brings CUDA. Needs micromamba.
TORCH_BUILD := pytorch=2.13.0=cpu_generic*
ACCELERATE := accelerate==1.16.0
TORCH_HOME := $(CURDIR)/build/torch
TORCH_READY := $(TORCH_HOME)/ready

# To run Python with torch, depend on $(TORCH_READY) and call $(TORCH_PYTHON). It finds torch
# first, then every package of the project's own environment.
TORCH_PYTHON := $(TORCH_HOME)/conda/bin/python

# The .pth file also loads conda's libstdc++, or wheels would load the system's, too old for torch.
$(TORCH_READY): mk/torch.mk $(READY)
	@set -e; \
	version=$$($(BIN)/python -c "import sysconfig; print(sysconfig.get_python_version())"); \
	packages=$$($(BIN)/python -c "import sysconfig; print(sysconfig.get_path('purelib'))"); \
	if [ -x $(TORCH_PYTHON) ]; then verb=install; else verb=create; fi; \
	echo "Installing $(TORCH_BUILD)"; \
	micromamba $$verb --quiet --yes --prefix $(TORCH_HOME)/conda --no-pyc \
		--override-channels --channel conda-forge python=$$version "$(TORCH_BUILD)"; \
	echo "import ctypes, glob, site; site.addsitedir('$$packages');" \
		"list(map(ctypes.CDLL, glob.glob('$(TORCH_HOME)/conda/lib/libstdc++.so.6')))" \
		> $(TORCH_HOME)/conda/lib/python$$version/site-packages/project.pth
	$(BIN)/uv pip install --quiet --python $(TORCH_PYTHON) --no-deps $(ACCELERATE)
	touch $@

torch: $(TORCH_READY)

test-torch: $(TORCH_READY)
	$(TORCH_PYTHON) -m pytest -q -n auto --dist worksteal tests/torch
