import math
import sys
from dataclasses import replace

import numpy as np
import pytest

from gevlm import Scene
from tests.support.helpers import OFFICE_CSV, run_process


def build_scene(ids, labels, other_labels=None):
    values = np.arange(3.0 * len(ids)).reshape(-1, 3)
    return Scene(
        name="room",
        ids=ids,
        labels=labels,
        centers=values,
        sizes=values + 1,
        yaws=values[:, 0] / 4,
        colors=values * 10,
        scores=np.full(len(ids), np.nan),
        other_labels=other_labels,
    )


@pytest.mark.parametrize(
    ("scene", "expected_digest"),
    [
        (build_scene((1, -20), ("chair", "desk")), "28eede673537a3a9ecc887448969bb6ef9c0bf589a1f44b3cbcc8bc59fba57c8"),
        (build_scene(("0042",), ("stühl",)), "ab96c8f831e970e1b8debc2d03af0dab92cc0575dfbb9a01015d145e7febeb0b"),
        (
            build_scene(("it's", '"a"\\'), ("a'b\"c", "tab\t\x1b\N{CHAIR}")),
            "8a947691ba52ff581bd6b6227e4d712b3e6e9b159d8ab4305c4cfb08c5352e11",
        ),
        (
            build_scene((1, 2, 3), ("a", "b", "c"), ((), (("stool", 1e-05),), (("it's", math.nan), ("d", 1.0)))),
            "3ee461d786b6044f3ecb17e91747f3091a79027e907d468036a6bd53748285be",
        ),
    ],
    ids=["integer ids", "one object", "escapes", "other labels"],
)
def test_digest_matches_values_stored_by_first_release(scene, expected_digest):
    assert scene.digest().hex() == expected_digest


def test_digest_is_equal_for_numpy_and_builtin_scalars():
    scene = build_scene((1,), ("chair",), ((("stool", 0.25),),))
    numpy_scene = replace(
        scene, ids=(np.int64(1),), labels=(np.str_("chair"),), other_labels=(((np.str_("stool"), np.float64(0.25)),),)
    )
    assert numpy_scene.digest() == scene.digest()


def test_scene_read_works_in_new_process_after_importing_only_scene():
    script = "import sys; from gevlm import Scene; print(len(Scene.read(sys.argv[1])))"
    assert run_process(sys.executable, "-c", script, OFFICE_CSV).stdout.strip() == "15"
