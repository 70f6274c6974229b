import math

import pytest

from gevlm import Scene

SIZE = {"size_x": 100, "size_y": 100, "size_z": 100}


@pytest.mark.parametrize(
    ("conventions", "center", "expected_direction"),
    [
        ({"up": "z"}, (400, 600, 50), math.atan2(4, 3)),
        ({"up": "y"}, (400, 50, 600), math.atan2(-4, 3)),
        ({"up": "z", "handedness": "left"}, (400, 600, 50), math.atan2(4, 3)),
    ],
)
@pytest.mark.parametrize("heading", [0, 90, 300, -720])
def test_distance_and_bearing_are_in_the_units_and_axes_of_the_file(
    grounder, conventions, center, expected_direction, heading
):
    row = {"label": "box", **dict(zip("xyz", center, strict=True)), **SIZE}
    scene = Scene.from_rows([row], units="cm", **conventions)
    (box,) = grounder.ground(scene, "the box", heading=heading, position=(100, 200)).objects
    assert box.distance == pytest.approx(500)
    assert box.bearing == pytest.approx(math.remainder(math.degrees(expected_direction) - heading, 360), abs=1e-3)


def test_distance_needs_a_position_and_bearing_also_a_heading(grounder, office_scene):
    def list_fields(**pose):
        return grounder.ground(office_scene, "the couch", **pose).objects[0].model_dump().keys() & {
            "distance",
            "bearing",
        }

    assert (list_fields(heading=0), list_fields(position=(1, 1))) == (set(), {"distance"})
