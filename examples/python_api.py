"""The Python API: open a slide, classify it and read the result.

python examples/python_api.py SLIDE [MODEL]
"""

import sys

import wsikit

path = sys.argv[1]
model = wsikit.load_model(sys.argv[2] if len(sys.argv) > 2 else "resnet18")
print(model.card.describe())

with wsikit.open_slide(path) as slide:
    pixels = slide.read_region((0, 0), size_px=(256, 256), mpp=1.0)
    print(f"{slide.size_level0} px at {slide.mpp} µm/px; read {pixels.shape}")

(row,) = wsikit.classify(path, model, out="wsikit-results")
result = row.open()
print(f"Label: {result.label}. Areas in mm²: {result.areas}")

tumour = result.probabilities[:, result.classes.index("tumor")]
print(f"The likeliest tumour tile is at {result.grid.boxes_level0[tumour.argmax(), :2]}")
