"""What is measured on a map: areas, foci, margins and hot spots, of a slide or of its parts."""
