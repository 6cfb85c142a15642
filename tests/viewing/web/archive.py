"""What the `archive` fixture is made of."""

HOSTILE = "<img src=x onerror=alert(1)> & é #1"
SCANNED_CORNER = 512, 256
TUMOUR_BOX = 768, 128, 640, 512
"""From the scanned corner. It is off centre, so that a mirrored or shifted map would miss it."""
