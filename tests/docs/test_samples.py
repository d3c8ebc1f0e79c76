"""Every Python sample runs as it stands. The pages that need NNX are in test_flax_samples.py."""

import documents
import pytest

pytestmark = pytest.mark.cpu


@pytest.mark.parametrize("page", documents.with_samples(need_nnx=False), ids=documents.name_of)
def test_a_page_runs_from_top_to_bottom(page, tmp_path):
    documents.run_samples(page, tmp_path)


def test_a_failure_names_its_line_in_the_page(tmp_path):
    page = tmp_path / "page.md"
    blocks = "```python\na = 1\n```\n```sh\nmake\n```\n- A\n  ```python\n  assert a == 2\n  ```\n"
    page.write_text(blocks)
    with pytest.raises(AssertionError, match=r'(?s)page.md.py", line 9.*AssertionError'):
        documents.run_samples(page, tmp_path)
