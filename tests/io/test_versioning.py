import pytest

from gevlm.errors import InputError
from gevlm.io.versioning import validate_format_version


def test_supported_version_is_returned():
    assert validate_format_version(2, (1, 2), source="data", kind="store") == 2


@pytest.mark.parametrize("version", [3, None, "1", [1]])
@pytest.mark.parametrize(("supported_versions", "expected_text"), [((1,), "format 1"), ((1, 2), "formats 1 and 2")])
def test_unsupported_version_error_names_both_versions(version, supported_versions, expected_text):
    with pytest.raises(InputError) as error:
        validate_format_version(version, supported_versions, source="data", kind="store")
    assert str(error.value) == f"data: a store of format {version}, and this gevlm reads {expected_text}"
