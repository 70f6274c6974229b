import re

import pytest

from gevlm.cli.extras import FULL_EXTRA_MODULES, report_missing_extra
from gevlm.errors import GevlmError
from tests.support.distributions import PROJECT


def test_modules_match_full_extra():
    packages = {re.match(r"[\w-]+", line)[0] for line in PROJECT["optional-dependencies"]["full"]}
    assert {name.lower().replace("_", "-") for name in FULL_EXTRA_MODULES} == packages | {"starlette"}


def test_missing_package_of_extra_gives_install_command():
    with pytest.raises(GevlmError, match=r"needs ray, .* `pip install '\.\[full\]'`"), report_missing_extra():
        raise ModuleNotFoundError(name="ray")


def test_other_missing_module_is_not_attributed_to_extra():
    with pytest.raises(ModuleNotFoundError), report_missing_extra():
        raise ModuleNotFoundError(name="numpy")
