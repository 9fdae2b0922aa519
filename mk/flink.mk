.PHONY: test-flink test-scale

# Needs Java 17 and Maven. The jars must match the installed Beam, so their folder is named after it.
# test-scale also needs 20 GB of memory.
test-flink test-scale: test-%: $(READY)
	@set -e; \
	beam=$$($(BIN)/python -c "from importlib.metadata import version; print(version('apache-beam'))"); \
	jars=$(CURDIR)/build/flink/$$beam; \
	if [ ! $$jars/fetched -nt tests/flink/pom.xml ]; then \
		echo "Fetching Flink and its runner for Beam $$beam"; \
		rm -rf $$jars; \
		mvn --batch-mode --quiet --file tests/flink/pom.xml dependency:copy-dependencies \
			-Dbeam.version=$$beam -DincludeScope=runtime -DoutputDirectory=$$jars; \
		touch $$jars/fetched; \
	fi; \
	FLINK_JARS=$$jars $(BIN)/pytest -q tests/$* $(PYTEST_FLAGS)
