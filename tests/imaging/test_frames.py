import pytest

from featmem.errors import UsageError
from featmem.imaging.frames import choose_frames


@pytest.mark.parametrize(
    ("choice", "frames"),
    [("first", [0]), ("middle", [4]), ("1", [4]), ("3", [1, 4, 7]), ("all", 9), ("50", 9)],
)
def test_choices_among_nine_frames(choice, frames):
    assert choose_frames(choice, 9) == (list(range(9)) if frames == 9 else frames)


@pytest.mark.parametrize("choice", ["", "0", "-1", "2.5", "last"])
def test_anything_else_is_wrong_usage(choice):
    with pytest.raises(UsageError, match="first, middle, all"):
        choose_frames(choice, 9)
