name: wsikit
display_name: wsikit
categories: [Annotation, IO, Visualization]
contributions:
  commands:
    - id: wsikit.read
      title: Open a slide or a wsikit result
      python_name: wsikit_napari.reader:get_reader
    - id: wsikit.sample
      title: Make a synthetic slide
      python_name: wsikit_napari.reader:sample_slide
    - id: wsikit.workbench
      title: See, classify and teach slides
      python_name: wsikit_napari.workbench:Workbench
  readers:
    - command: wsikit.read
      accepts_directories: true
      filename_patterns:
        ["*.svs", "*.tif", "*.tiff", "*.btf", "*.tf2", "*.tf8", "*.qptiff", "*.ndpi", "*.vms",
         "*.vmu", "*.scn", "*.mrxs", "*.svslide", "*.bif", "*.avs", "*.czi", "*.dcm", "*.jp2",
         "*.dicom", "*.vsi", "*.isyntax", "*.png", "*.jpg", "*.jpeg", "*.bmp", "*.webp", "*.zarr"]
  sample_data:
    - command: wsikit.sample
      key: synthetic_slide
      display_name: Synthetic H&E slide
  widgets:
    - command: wsikit.workbench
      display_name: Slides
