"""The loaders of vLLM and vllm-ascend take our folders, and do not take broken ones."""

import pytest

from breakages import BREAKAGES
from cases import CASES, MAX_ERROR, REQUESTS, max_error
from models import PROMPT
from server import LoadError


@pytest.mark.parametrize("case", CASES, ids=str)
def test_our_folder_is_served(case, output_of, servers, error_of, record_property):
    schemes, logits = servers[case.engine].run(output_of(case), PROMPT)

    assert REQUESTS[case.request].unintended(schemes) == {}
    error = error_of(logits, case)
    record_property("error", error)
    assert error < max_error(schemes)


@pytest.mark.parametrize("breakage", BREAKAGES, ids=str)
def test_broken_folder_is_noticed(
    tmp_path, breakage, output_of, servers, error_of, record_property
):
    server = servers[breakage.case.engine]
    folder = breakage.broken_copy(output_of(breakage.case), tmp_path / "broken")

    if breakage.error:
        with pytest.raises(LoadError, match=breakage.error):
            server.run(folder, PROMPT)
    else:
        _, logits = server.run(folder, PROMPT)
        error = error_of(logits, breakage.case)
        record_property("error", error)
        assert not error < max(MAX_ERROR.values())  # It may be NaN.
