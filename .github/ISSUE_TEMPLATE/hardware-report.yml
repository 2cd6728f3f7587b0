name: Hardware report
description: Tell us how shohin does on your processor or GPU, whether or not anything failed.
title: "Hardware report: "
body:
  - type: markdown
    attributes:
      value: >-
        Few machines have been tried, so every report helps. Neither command below needs a model, Python or the network.
        Close other busy programs first.
  - type: input
    id: machine
    attributes:
      label: Machine
      description: The processor, the GPU, the memory and the system.
      placeholder: Ryzen 7 5800X, RTX 3060 12 GB, 32 GB, Windows 11
    validations:
      required: true
  - type: textarea
    id: doctor
    attributes:
      label: The report
      description: >-
        Run `shohin doctor --full`, and paste `shohin-report.txt`. If the command crashed, paste what it printed.
      render: text
    validations:
      required: true
  - type: textarea
    id: bench
    attributes:
      label: Speed
      description: >-
        The output of `shohin bench --shape 27b --type pq2_0`, or of a smaller shape such as `8b` if that does not fit.
      render: text
  - type: textarea
    id: remarks
    attributes:
      label: Anything else
      description: For example, a screen that froze, or a speed that you get from another engine.
