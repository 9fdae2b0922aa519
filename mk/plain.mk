.PHONY: test-plain

# What `pip install .` gives: no extras, and the newest Beam that setup.py allows.
PLAIN_HOME := $(CURDIR)/build/plain

test-plain: $(READY)
	$(BIN)/uv venv --quiet --clear --python $(BIN)/python $(PLAIN_HOME)
	grep -v '^apache-beam==' requirements.txt > $(PLAIN_HOME)/others.txt
	$(BIN)/uv pip install --quiet --python $(PLAIN_HOME) --constraints $(PLAIN_HOME)/others.txt \
		--reinstall-package preshuffle .
	PLAIN_BIN=$(PLAIN_HOME)/bin $(BIN)/pytest -q tests/plain
