import json

import pytest

from tests import builders
from wsikit.slides.opening import open_slide
from wsikit.tiling.annotations import read_annotations


@pytest.fixture
def read(tmp_path):
    with open_slide(builders.write_tiff(tmp_path / "a.tif", builders.glass((500, 300)))) as plain:

        def call(content, slide=plain, pack=bytes):
            text = content if isinstance(content, str) else json.dumps(content)
            (tmp_path / "outlines").write_bytes(pack(text.encode("utf-8-sig")))
            return read_annotations(tmp_path / "outlines", slide)

        yield call
