from tests.builders import write_image
from tests.pipeline.running import run
from wsikit import Sample
from wsikit.pipeline.execution import tasks
from wsikit.slides.synthetic import tissue_pixels


def test_a_patients_loose_tiles_are_fitted_once(tiny_model, tmp_path, monkeypatch):
    def fit_group(samples, *rest):
        fitted.append(len(samples))
        return real(samples, *rest)

    fitted, real = [], tasks.fit_group
    monkeypatch.setattr(tasks, "fit_group", fit_group)
    paths = [
        write_image(tmp_path / f"{n}.png", tissue_pixels((128, 128), seed=n)) for n in range(4)
    ]
    samples = [Sample(path, path.name, patient="one") for path in paths]
    rows = run(samples, tiny_model, tmp_path / "out", mpp=0.5)
    assert ([row.status for row in rows], fitted) == (["ok"] * 4, [4])
