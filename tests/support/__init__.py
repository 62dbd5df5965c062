import pytest

pytest.register_assert_rewrite("support.serving_cases")
