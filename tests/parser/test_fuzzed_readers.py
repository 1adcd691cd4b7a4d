import builtins

import pytest

from tests.support import fuzz_readers


@pytest.mark.parametrize("reader", fuzz_readers.READERS)
def test_damaged_text_loads_or_is_refused(reader):
    counts, faults = fuzz_readers.fuzz(reader, range(500))
    assert not faults
    assert counts["accepted"] > 20 and counts["refused"] > 20


@pytest.mark.parametrize("call", fuzz_readers.CALLS[:-1])
def test_the_fuzzer_would_notice_text_that_runs(call):
    with pytest.raises(fuzz_readers.Fault, match="executed"), fuzz_readers.watched():
        eval(call)
    assert not hasattr(builtins, "canary")
