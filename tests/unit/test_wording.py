"""Foreign text in messages."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from leakguard.wording import without_keys


@given(st.text() | st.text("'\"[]\\\n a"))
def test_any_key_is_blanked_and_the_rest_is_kept(key):
    assert without_keys(f"the run's a[{key!r}][].b[{key!r}] isn't [3]") == "the run's a[][].b[] isn't [3]"


@pytest.mark.parametrize("text", ["a['cut of", "a['cut off'", "a['cut\\"])
def test_a_key_that_was_cut_short_is_blanked(text):
    assert without_keys(f"{text}\nnext line") == "a[]\nnext line"
