.PHONY: test-peers

# The peers, then what they import beyond torch and the project's own environment. Their declared
# dependencies, which are left out, would bring CUDA and the clients of five clouds.
PEERS := megatron-core==0.16.1 mosaicml-streaming==0.13.0 datatrove==0.10.1 \
	brotli==1.2.1 catalogue==2.0.10 cramjam==2.15.0 humanize==4.17.0 loguru==0.8.0 \
	python-snappy==0.7.3 zstd==1.5.7.2
PEERS_HOME := $(CURDIR)/build/peers

$(PEERS_HOME)/ready: mk/peers.mk $(READY)
	rm -rf $(PEERS_HOME)
	$(BIN)/uv pip install --quiet --python $(BIN)/python --no-deps --target $(PEERS_HOME) $(PEERS)
	touch $@

# torch.mk is read after this file, too late for $(TORCH_READY) to be named here.
test-peers: $(PEERS_HOME)/ready $(CURDIR)/build/torch/ready
	PYTHONPATH=$(PEERS_HOME) $(TORCH_PYTHON) -m pytest -q tests/peers
