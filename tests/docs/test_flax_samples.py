"""The samples of the pages that need NNX, which does not import under every JAX."""

import documents
import flax.nnx  # noqa: F401  (so that this file is left out where the other tests of NNX are)
import pytest

pytestmark = pytest.mark.cpu


@pytest.mark.parametrize("page", documents.with_samples(need_nnx=True), ids=documents.name_of)
def test_a_page_runs_from_top_to_bottom(page, tmp_path):
    documents.run_samples(page, tmp_path)
