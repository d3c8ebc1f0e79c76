# The order of CI's jobs. The long ones start first, so that no core idles at the end.

JOBS := venv kernels_sanitize cuda kernels_arm notebooks test-newest test-oldest kernels_release \
        kernels_chains clang lint kernels_threads

.PHONY: all $(JOBS)
all: $(JOBS)

# These need the environment, or the compiled kernels that it leaves in ccache.
cuda test-oldest test-newest notebooks kernels_release kernels_chains clang lint: venv
kernels_chains: kernels_sanitize

SHELL := /bin/bash
$(JOBS):
	@echo "=== .ci/$(subst _, ,$@)"; TIMEFORMAT="=== $@: %0R s, %0U s of user time"; \
	  time .ci/$(subst _, ,$@)
