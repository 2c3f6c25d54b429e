# All the checks as one graph, so that compiling fills the time that installing and testing leave idle.
include Makefile

.PHONY: checks packages

checks: lint test-all test-isas test-sanitizers test-threads test-package

packages:
	bash .ci/install chromium-headless-shell fish g++-aarch64-linux-gnu git iproute2 libsimde-dev qemu-user zsh

test-all test-package build/simde build/neon: | packages

# One pip at a time. The smallest install goes first, since the test builds wait for it.
$(VENV)/.installed: | $(VENV)/.group-dev
$(VENV)/.group-test: | $(VENV)/.installed

# These take only the time that is left over. Tests never do, since a starved one would time out.
build/simde build/neon build/threads: private NICE := nice -n 19
