name: cpn-pipeline
display_name: cpn
categories: [Segmentation]
contributions:
  commands:
    - id: cpn-pipeline.widget
      title: Outline cells
      python_name: cpn.napari.widget:CpnWidget
    - id: cpn-pipeline.sample
      title: Simulated nuclei
      python_name: cpn.napari.layers:create_sample_data
  widgets:
    - command: cpn-pipeline.widget
      display_name: Outline cells
  sample_data:
    - command: cpn-pipeline.sample
      key: nuclei
      display_name: Simulated nuclei
